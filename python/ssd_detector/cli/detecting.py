"""The options of the commands that run a detector. Those left out take their defaults from the Python calls."""

from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from ssd_detector.inference.options import CPU_BATCH_SIZE, GPU_BATCH_SIZE, DetectionOptions

_USUAL = DetectionOptions()


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    weights: Positional[str]
    """A weights file, an exported .onnx file, another project's SSD300 checkpoint, or coco for torchvision's."""
    score_threshold: Annotated[
        float | None, arg(help=f"Keep detections that score above this. By default {_USUAL.score_threshold}.")
    ] = None
    iou_threshold: Annotated[
        float | None,
        arg(help=f"Drop a box that overlaps a better one of its class by more. By default {_USUAL.iou_threshold}."),
    ] = None
    max_detections: int | None = None
    """The most detections in one picture. By default there is no limit."""

    def arguments(self) -> dict[str, Any]:
        """The keywords of the Python call, which are all but the options that shape the printed output."""
        flat: dict[str, Any] = {}
        for name, value in vars(self).items():
            if is_dataclass(value) and not isinstance(value, type):
                flat |= asdict(value)
            elif name not in ("json", "at"):
                flat[name] = value
        return flat


@dataclass(frozen=True, kw_only=True)
class RunningOptions(ModelOptions):
    tile: Annotated[int | None, arg(metavar="SIZE")] = None
    """Also search larger pictures in overlapping tiles of this many pixels. By default as in training; 0 for none."""
    batch_size: Annotated[
        int | None,
        arg(
            help=f"Pictures per pass of the network. By default {CPU_BATCH_SIZE} on the CPU, {GPU_BATCH_SIZE} on a GPU."
        ),
    ] = None
    device: str | None = None
    """Such as cpu or cuda:1. By default cuda if there is a GPU, or else cpu."""
    precision: Literal["float32", "auto", "bfloat16", "float16"] = "float32"
    """Of the network. auto takes a 16-bit type where that is faster, which moves scores slightly."""
