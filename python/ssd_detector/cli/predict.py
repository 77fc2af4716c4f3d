"""``ssd predict``."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from ssd_detector.cli.detecting import RunningOptions
from ssd_detector.errors import UserError, printable


@dataclass(frozen=True, kw_only=True)
class Options(RunningOptions):
    """Detect objects in pictures and video. The exit status is 1 if anything could not be read or written."""

    sources: Annotated[Positional[list[str]], arg(metavar="SOURCE...")]
    """Pictures, videos and folders of them."""
    out: Annotated[Path | None, arg(metavar="DIR")] = None
    """Draw the detections into this folder, as NAME.detections.jpg or NAME.detections.mp4."""
    labels: Annotated[Path | None, arg(metavar="DIR")] = None
    """Write the pictures and their detections into this folder as a YOLO data set. No label file is replaced."""
    json: bool = False
    """Print one line of JSON per picture or frame."""


def run(options: Options) -> int:
    if not options.sources:
        raise UserError("name at least one picture, video or folder after the weights")
    from ssd_detector.inference.prediction import predict_stream

    failed = kept = 0
    with closing(predict_stream(**options.arguments())) as results:
        for result in results:
            error = result.pop("error", None)
            if "boxes" in result:
                print(_as_json(result) if options.json else _as_text(result), flush=True)
            if error is not None:
                failed += 1
                print(f"ssd: {printable(error)}", file=sys.stderr)
            elif options.labels is not None and "label_file" not in result:
                kept += 1
    if kept:
        print(f"{kept:,} picture(s) already had labels in {printable(options.labels)}, which are kept", file=sys.stderr)
    return 1 if failed else 0


def _as_json(result: dict[str, Any]) -> str:
    numbers = {
        "boxes": result["boxes"].double().round(decimals=3).tolist(),
        "scores": result["scores"].double().round(decimals=6).tolist(),
        "labels": result["labels"].tolist(),
    }
    return json.dumps(result | numbers)


def _as_text(result: dict[str, Any]) -> str:
    frame = f" frame {result['frame']}" if "frame" in result else ""
    counts = ", ".join(f"{count} {name}" for name, count in Counter(result["names"]).most_common())
    drawn = f" -> {result['drawn']}" if "drawn" in result and not result.get("time") else ""
    return printable(f"{result['image']}{frame}: {counts or 'nothing found'}{drawn}")
