"""``ssd predict``."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from ssd_detector.errors import UserError
from ssd_detector.inference.options import ThresholdOptions


@dataclass(frozen=True)
class Options(ThresholdOptions):
    """Detect objects in pictures and video. The exit status is 1 if any source could not be read."""

    weights: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="WEIGHTS")]
    """A weights file, a torchvision or ssd.pytorch SSD300 checkpoint, or `coco` for torchvision's published model."""
    sources: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE...")]
    """Pictures, videos and folders of them."""
    out: Path | None = None
    """Draw the detections into this folder, as NAME.detections.jpg or NAME.detections.mp4."""
    json: bool = False
    """Print one line of JSON per picture or frame."""
    batch_size: int | None = None
    """Pictures per pass of the network. By default 4 on the CPU and 32 on a GPU."""
    device: str = "auto"
    """Such as cpu or cuda:1."""
    precision: Literal["float32", "auto", "bfloat16", "float16"] = "float32"
    """`auto` takes a 16-bit type where that is faster, which moves scores slightly."""


def run(options: Options) -> int:
    if not options.sources:
        raise UserError("name at least one picture, video or folder after the weights")
    from ssd_detector.inference.prediction import predict_stream

    settings = {name: value for name, value in vars(options).items() if name != "json"}
    failed = False
    with closing(predict_stream(**settings)) as results:
        for result in results:
            if "error" in result:
                failed = True
                print(f"ssd: {result['error']}", file=sys.stderr)
            else:
                print(_as_json(result) if options.json else _as_text(result), flush=True)
    return int(failed)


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
    drawn = f" -> {result['drawn']}" if "drawn" in result and not result.get("frame") else ""
    return f"{result['image']}{frame}: {counts or 'nothing found'}{drawn}"
