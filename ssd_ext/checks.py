"""Argument checks that the ops share. Each error quotes the value at fault."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# The kernels index with 32 bits and pack a prior and a column into one such index.
MAX_BOXES = 2**26
MAX_COLUMNS = 2**16
MAX_SCORES_PER_IMAGE = 2**31

FLOATING = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGER = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})


def tensor_shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    return tensor.shape


def floating_shape(name: str, tensor: Tensor) -> torch.Size:
    if isinstance(tensor, Tensor) and tensor.dtype in FLOATING:
        return tensor.shape
    tensor_shape(name, tensor)
    raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_integer(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in INTEGER:
        raise TypeError(f"{name} must have an integer type, got {tensor.dtype}")


def shape_error(name: str, expected: str | Sequence[int], shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"{name} must have shape {expected if isinstance(expected, str) else list(expected)}, got {list(shape)}"
    )


def limit_error(what: str, count: int, limit: int) -> ValueError:
    return ValueError(f"{count} {what} are past ssd_ext's limit of {limit}")


def box_count(name: str, boxes: Tensor) -> int:
    """Check ``[N, 4]`` boxes and give N."""
    shape = floating_shape(name, boxes)
    if len(shape) != 2 or shape[1] != 4:
        raise shape_error(name, "[N, 4]", shape)
    if shape[0] > MAX_BOXES:
        raise limit_error(f"rows of {name}", shape[0], MAX_BOXES)
    return shape[0]


def count_priors(priors: Tensor, images: int) -> int:
    """Check ``[P, 4]`` priors, or ``[B, P, 4]`` for that many images, and give P."""
    shape = floating_shape("priors", priors)
    if len(shape) not in (2, 3) or shape[-1] != 4 or (len(shape) == 3 and shape[0] != images):
        raise shape_error("priors", f"[P, 4] or [{images}, P, 4]", shape)
    if shape[-2] > MAX_BOXES:
        raise limit_error("priors", shape[-2], MAX_BOXES)
    return shape[-2]


def head_shape(scores_name: str, scores: Tensor, boxes_name: str, boxes: Tensor, priors: Tensor | None) -> torch.Size:
    """Check a head's ``[B, P, C]`` scores against its ``[B, P, 4]`` boxes and its priors, and give B, P, C."""
    shape, boxes_shape = floating_shape(scores_name, scores), floating_shape(boxes_name, boxes)
    if len(shape) != 3:
        raise shape_error(scores_name, "[B, P, C]", shape)
    batch, prior_count, columns = shape
    if boxes_shape != (batch, prior_count, 4):
        error = shape_error(
            boxes_name, f"{[batch, prior_count, 4]} to go with {scores_name} {list(shape)}", boxes_shape
        )
        raise ValueError(f"{error}{_transpose_hint(scores_name, shape, boxes_name, boxes_shape)}")
    if priors is not None and count_priors(priors, batch) != prior_count:
        raise shape_error("priors", f"{[prior_count, 4]} to go with {scores_name} {list(shape)}", priors.shape)
    check_head_limits(prior_count, columns)
    return shape


def check_head_limits(prior_count: int, columns: int) -> None:
    if prior_count > MAX_BOXES:
        raise limit_error("priors", prior_count, MAX_BOXES)
    if columns > MAX_COLUMNS:
        raise limit_error("score columns", columns, MAX_COLUMNS)
    if prior_count * columns > MAX_SCORES_PER_IMAGE:
        raise limit_error("scores per image", prior_count * columns, MAX_SCORES_PER_IMAGE)


def _transpose_hint(scores_name: str, scores: Sequence[int], boxes_name: str, boxes: Sequence[int]) -> str:
    """Many heads give ``[B, C, P]`` and ``[B, 4, P]``."""
    if len(boxes) != 3 or boxes[0] != scores[0]:
        return ""
    if boxes[1:] == (scores[2], 4):
        return f". If {scores_name} is [B, C, P], pass {scores_name}.mT, which copies nothing"
    if boxes[1:] == (4, scores[1]):
        return f". If {boxes_name} is [B, 4, P], pass {boxes_name}.mT, which copies nothing"
    if boxes[1:] == (4, scores[2]):
        return f". If they are [B, C, P] and [B, 4, P], pass {scores_name}.mT and {boxes_name}.mT, which copy nothing"
    return ""


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_count(name: str, value: int) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")


def check_variances(variances: Sequence[float]) -> None:
    is_pair = hasattr(variances, "__len__") and len(variances) == 2
    if not (is_pair and 0 < variances[0] < math.inf and 0 < variances[1] < math.inf):
        given = tuple(variances) if isinstance(variances, list) else variances  # the dispatcher turns tuples into lists
        raise ValueError(f"variances must be two positive numbers, for the centre and the size, got {given}")


def result_type(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32
