"""Make torchvision's detectors use these ops. torchvision is imported only when :func:`accelerate` is called."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Make one torchvision detection model use these ops, in place, and return it.

    Takes SSD, SSDLite, RetinaNet, FCOS and Faster, Mask and Keypoint R-CNN, with any backbone and heads. In float32,
    with distinct scores, losses, gradients and detections equal the stock model's within rounding. Thresholds are
    read from the model on every call. The state dict keeps its keys. A second call changes nothing.

    Raises:
        TypeError: for any other model, or one that customises a method, matcher or box coder that would be replaced.
            The model is then left as it was.
    """
    from ssd_ext.accelerated.families import accelerate_parts

    accelerate_parts(model)
    return model
