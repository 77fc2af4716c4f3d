"""``ssd export``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from ssd_detector.inference.options import ThresholdOptions


@dataclass(frozen=True)
class Options(ThresholdOptions):
    """Write a detector as one ONNX file, from pixels to final detections."""

    weights: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="WEIGHTS")]
    """As for `ssd predict`."""
    out: Path
    """The file to write, ending in .onnx."""
    resize: bool = True
    """Take pictures of any size. Without this they must have the network's input size."""


def run(options: Options) -> int:
    from ssd_detector.tools.export import export

    print(export(**vars(options)))
    return 0
