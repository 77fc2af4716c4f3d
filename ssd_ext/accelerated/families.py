"""Which parts of which torchvision models are replaced."""

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ssd_ext.accelerated.dense import AcceleratedFCOS, AcceleratedRetinaNet
from ssd_ext.accelerated.overlay import Overlay
from ssd_ext.accelerated.rcnn import AcceleratedRoIHeads, AcceleratedRPN
from ssd_ext.accelerated.ssd import AcceleratedSSD


def accelerate_parts(model: nn.Module) -> None:
    """Check every part, then change every part, so that a refusal leaves the model whole."""
    parts = [(part, overlay) for part, overlay in _find_parts(model) if not isinstance(part, overlay)]
    for part, overlay in parts:
        overlay.check_methods(part)
        overlay.check_settings(part)
    for part, overlay in parts:
        overlay.install(part)


def _find_parts(model: nn.Module) -> list[tuple[nn.Module, type[Overlay]]]:
    if isinstance(model, SSD):
        return [(model, AcceleratedSSD)]
    if isinstance(model, RetinaNet):
        return [(model, AcceleratedRetinaNet)]
    if isinstance(model, FCOS):
        return [(model, AcceleratedFCOS)]
    if isinstance(model, GeneralizedRCNN):
        return [(model.rpn, AcceleratedRPN), (model.roi_heads, AcceleratedRoIHeads)]
    raise TypeError(
        "accelerate takes torchvision's SSD, SSDLite, RetinaNet, FCOS or Faster, Mask or Keypoint R-CNN, got "
        f"{type(model).__name__}. If that wraps such a model, accelerate the model inside it."
    )
