"""Ground truth in the two forms that the kernels read: padded, or concatenated with a count for each image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssd_ext.checks import MAX_BOXES, box_count, check_integer, floating_shape, limit_error, shape_error, tensor_shape


def join_boxes(
    boxes: Tensor | Sequence[Tensor], priors: Tensor, name: str = "boxes"
) -> tuple[Tensor, list[int] | None]:
    """Give padded boxes as they are, or a list as ``[N, 4]`` boxes and their counts."""
    if isinstance(boxes, Tensor):
        return boxes, None
    if not isinstance(boxes, (list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(boxes).__name__}")
    parts, counts = [], []
    for image, part in enumerate(boxes):
        usual = isinstance(part, Tensor) and part.dtype is torch.float32
        shape = part.shape if usual else tensor_shape(f"{name}[{image}]", part)
        if shape == (0,):  # torch.tensor([]), as data sets give for an image without objects
            counts.append(0)
            continue
        if not usual or len(shape) != 2 or shape[1] != 4:
            box_count(f"{name}[{image}]", part)
            part = part if part.dtype is torch.float64 else part.float()  # autocast's cat refuses the other half type
        parts.append(part)
        counts.append(shape[0])
    if not parts:
        floating_shape("priors", priors)
        return priors.new_empty((0, 4)), counts
    return _concatenate(name, parts), counts


def join_labels(labels: Tensor | Sequence[Tensor], counts: list[int] | None, boxes: Tensor) -> Tensor:
    """Give int64 labels in the form that :func:`join_boxes` gave the boxes."""
    if counts is None:
        if not isinstance(labels, Tensor):
            raise TypeError(f"labels must be a padded tensor, as boxes is, got {type(labels).__name__}")
        check_integer("labels", labels)
        return labels.long()
    if not isinstance(labels, (list, tuple)):
        raise TypeError(f"labels must be a list, as boxes is, got {type(labels).__name__}")
    if len(labels) != len(counts):
        raise ValueError(f"labels has {len(labels)} images, but boxes has {len(counts)}")
    parts = []
    for image, (part, count) in enumerate(zip(labels, counts, strict=True)):
        if not (isinstance(part, Tensor) and part.dtype is torch.int64 and part.shape == (count,)):
            if tensor_shape(f"labels[{image}]", part) != (count,):
                raise shape_error(f"labels[{image}]", [count], part.shape)
            if count:
                check_integer(f"labels[{image}]", part)
            part = part.long()
        parts.append(part)
    return _concatenate("labels", parts) if parts else boxes.new_empty(0, dtype=torch.int64)


def split_images(joined: Tensor, counts: Sequence[int] | None) -> Tensor | Sequence[Tensor]:
    """Undo :func:`join_boxes` or :func:`join_labels`, for a twin."""
    return joined if counts is None else joined.split_with_sizes(counts)


def batch_size(boxes: Tensor, counts: Sequence[int] | None, name: str = "boxes") -> int:
    """Check what :func:`join_boxes` gave, and give the number of images."""
    if counts is not None:
        box_count(name, boxes)
        return len(counts)
    shape = floating_shape(name, boxes)
    if len(shape) != 3 or shape[2] != 4:
        raise shape_error(name, "[B, G, 4], or be a list of [G, 4] tensors", shape)
    if shape[1] > MAX_BOXES:
        raise limit_error(f"{name} per image", shape[1], MAX_BOXES)
    return shape[0]


def _concatenate(name: str, parts: list[Tensor]) -> Tensor:
    devices = {part.device for part in parts}
    if len(devices) > 1:
        raise ValueError(f"{name} must all be on one device, got {sorted(map(str, devices))}")
    return torch.cat(parts)
