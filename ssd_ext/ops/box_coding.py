"""``encode`` and ``decode``."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import MAX_BOXES, check_variances, floating_shape, limit_error, result_type, shape_error
from ssd_ext.dispatch import Arguments, Backward, define, kernels


def encode(boxes: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Express boxes as offsets from their priors.

    Args:
        boxes: ``[..., P, 4]``. The result is differentiable in them.
        priors: ``[P, 4]``, or the shape of ``boxes``. They are constants, and get no gradient.
        variances: divisors of the centre's shift, measured in prior sizes, and of the log of the size ratio.

    Returns:
        ``[..., P, 4]`` offsets: x, y, width, height.
    """
    return _encode(boxes, priors, variances)


def decode(offsets: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Turn offsets back into boxes: the inverse of :func:`encode`.

    Args:
        offsets: ``[..., P, 4]``. The result is differentiable in them.
        priors: ``[P, 4]``, or the shape of ``offsets``. They are constants, and get no gradient.
        variances: as in :func:`encode`.

    Returns:
        ``[..., P, 4]`` boxes, unclipped. A side grows to at most 1000 / 16 times the prior's.
    """
    return _decode(offsets, priors, variances)


def _define_coding(name: str, rows_name: str) -> Callable[..., Tensor]:
    """Define one direction. Its rows, which are boxes or offsets, are the first argument of both passes."""

    def check(args: Arguments) -> None:
        shape, priors_shape = floating_shape(rows_name, args[0]), floating_shape("priors", args.priors)
        if len(shape) < 2 or shape[-1] != 4:
            raise shape_error(rows_name, "[..., P, 4]", shape)
        if priors_shape != ((shape[-2], 4) if len(priors_shape) == 2 else shape):
            raise shape_error("priors", f"{[shape[-2], 4]}, or that of {rows_name}, {list(shape)}", priors_shape)
        if shape[-2] > MAX_BOXES:
            raise limit_error("priors", shape[-2], MAX_BOXES)
        check_variances(args.variances)

    return define(
        f"{name}(Tensor {rows_name}, Tensor priors, float[] variances) -> Tensor out",
        check=check,
        allocate=_allocate,
        run=_runner(getattr(kernels, name), _allocate),
        twin=getattr(reference, name),
        differentiable=(rows_name,),
        backward=Backward(_allocate_gradient, _runner(getattr(kernels, f"{name}_backward"), _allocate_gradient)),
    )


def _allocate(args: Arguments) -> Tensor:
    rows = args[0]
    return rows.new_empty(*rows.shape, dtype=result_type(rows, args.priors))


def _allocate_gradient(args: Arguments) -> Tensor:
    return args[0].new_empty(*args[0].shape)


def _runner(kernel: Callable[..., None], allocate: Callable[[Arguments], Tensor]) -> Callable[[Arguments], Tensor]:
    def run(args: Arguments) -> Tensor:
        out = allocate(args)
        if out.ndim <= 3:
            kernel(args, out=out)
        else:  # kernels see one batch dimension
            flat = (value.flatten(0, -3) if isinstance(value, Tensor) and value.ndim > 3 else value for value in args)
            kernel(args._make(flat), out=out.flatten(0, -3))
        return out

    return run


_encode = _define_coding("encode", "boxes")
_decode = _define_coding("decode", "offsets")
