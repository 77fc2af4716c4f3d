"""``box_iou``."""

from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import INTEGER, box_count, result_type
from ssd_ext.dispatch import Arguments, define, kernels


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the intersection over union of every pair of boxes.

    Args:
        a: ``[N, 4]`` boxes. Integer coordinates are converted.
        b: ``[M, 4]`` boxes.

    Returns:
        ``[N, M]`` IoU, 0 where either box is empty, inverted or not finite.

    Raises:
        RuntimeError: if a gradient is required. This op has none.
    """
    return _box_iou(_floating(a), _floating(b))


def _floating(boxes: Tensor) -> Tensor:
    return boxes.float() if isinstance(boxes, Tensor) and boxes.dtype in INTEGER else boxes


def _check(args: Arguments) -> None:
    box_count("a", args.a)
    box_count("b", args.b)


def _allocate(args: Arguments) -> Tensor:
    a, b = args
    return a.new_empty(a.shape[0], b.shape[0], dtype=result_type(a, b))


def _run(args: Arguments) -> Tensor:
    out = _allocate(args)
    kernels.box_iou(args, out=out)
    return out


_box_iou = define(
    "box_iou(Tensor a, Tensor b) -> Tensor out",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=reference.box_iou,
    differentiable=("a", "b"),
)
