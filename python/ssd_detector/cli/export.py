"""``ssd export``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from ssd_detector.cli.detecting import ModelOptions
from ssd_detector.errors import printable
from ssd_detector.metrics import Caps


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Write a detector as one ONNX file, from pixels to final detections."""

    weights: Positional[str]
    """A weights file, another project's SSD300 checkpoint, or coco for torchvision's."""
    out: Path
    """The file to write, ending in .onnx."""
    max_detections: Annotated[
        int | None,
        arg(help=f"The rows of the outputs. By default {Caps.max_detections}, or more after training on crowds."),
    ] = None
    resize: bool = True
    """Take pictures of any size. Without this they must have the network's input size."""


def run(options: Options) -> int:
    from ssd_detector.tools.export import export

    print(printable(export(**options.arguments())))
    return 0
