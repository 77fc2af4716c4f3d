"""``box_iou``."""

from collections.abc import Sequence
from itertools import zip_longest

from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import INTEGER, MAX_BOXES, floating_shape, limit_error, result_type, shape_error
from ssd_ext.dispatch import Arguments, define, kernels


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the intersection over union of every pair of boxes.

    Args:
        a: ``[..., N, 4]`` boxes. Integer coordinates are converted.
        b: ``[..., M, 4]`` boxes. The leading dimensions of ``a`` and ``b`` broadcast.

    Returns:
        ``[..., N, M]`` IoU, 0 where either box is empty, inverted or not finite.

    Raises:
        RuntimeError: if a gradient is required. This op has none.
    """
    return _box_iou(_floating(a), _floating(b))


def _floating(boxes: Tensor) -> Tensor:
    return boxes.float() if isinstance(boxes, Tensor) and boxes.dtype in INTEGER else boxes


def _check(args: Arguments) -> None:
    a, b = _boxes_shape("a", args.a), _boxes_shape("b", args.b)
    if len(a) > 2 and any(m != n and m != 1 and n != 1 for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"the leading dimensions of a and b must broadcast, got shapes {list(a)} and {list(b)}")


def _boxes_shape(name: str, boxes: Tensor) -> tuple[int, ...]:
    shape = floating_shape(name, boxes)
    if len(shape) < 2 or shape[-1] != 4:
        raise shape_error(name, "[..., N, 4]", shape)
    if shape[-2] > MAX_BOXES:
        raise limit_error(f"rows of {name}", shape[-2], MAX_BOXES)
    return shape


def _allocate(args: Arguments) -> Tensor:
    a, b = args.a.shape, args.b.shape
    batch = () if len(a) == len(b) == 2 else _broadcast(a[:-2], b[:-2])
    return args.a.new_empty(*batch, a[-2], b[-2], dtype=result_type(*args))


def _broadcast(a: Sequence[int], b: Sequence[int]) -> list[int]:
    """Like ``torch.broadcast_shapes``, which takes longer than a small kernel."""
    return [n if m == 1 else m for m, n in zip_longest(reversed(a), reversed(b), fillvalue=1)][::-1]


def _run(args: Arguments) -> Tensor:
    out = _allocate(args)
    if out.ndim == 2:
        kernels.box_iou(args, out=out)
    else:  # kernels see one batch dimension
        a, b = (boxes.expand(*out.shape[:-2], -1, -1).flatten(0, -3) for boxes in args)
        kernels.box_iou(args, a=a, b=b, out=out.flatten(0, -3))
    return out


_box_iou = define(
    "box_iou(Tensor a, Tensor b) -> Tensor out",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=reference.box_iou,
    differentiable=("a", "b"),
)
