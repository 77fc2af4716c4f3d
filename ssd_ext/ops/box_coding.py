"""``encode`` and ``decode``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import MAX_BOXES, check_variances, floating_shape, limit_error, result_type, shape_error
from ssd_ext.dispatch import define, define_gradient, is_direct, kernels, lacks_kernels

_CODINGS = ("encode", "decode", "encode_backward", "decode_backward")  # in the order of `Coding` in box_coding.h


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


def _define_coding(
    name: str, rows_name: str, twin: Callable[..., Tensor]
) -> Callable[[Tensor, Tensor, Sequence[float]], Tensor]:
    """Register one direction with its backward op, and give the function that calls it."""
    forward_coding, backward_coding = _CODINGS.index(name), _CODINGS.index(f"{name}_backward")

    def check(rows: Tensor, priors: Tensor, variances: Sequence[float]) -> torch.Size:
        shape, priors_shape = floating_shape(rows_name, rows), floating_shape("priors", priors)
        if len(shape) < 2 or shape[-1] != 4:
            raise shape_error(rows_name, "[..., P, 4]", shape)
        if priors_shape != ((shape[-2], 4) if len(priors_shape) == 2 else shape):
            raise shape_error("priors", f"{[shape[-2], 4]}, or that of {rows_name}, {list(shape)}", priors_shape)
        if shape[-2] > MAX_BOXES:
            raise limit_error("priors", shape[-2], MAX_BOXES)
        check_variances(variances)
        return shape

    def allocate(rows: Tensor, priors: Tensor, variances: Sequence[float]) -> Tensor:
        return rows.new_empty(*check(rows, priors, variances), dtype=result_type(rows, priors))

    def run(rows: Tensor, priors: Tensor, variances: Sequence[float]) -> Tensor:
        return _launch(forward_coding, rows, priors, rows, variances, allocate(rows, priors, variances))

    def allocate_backward(upstream: Tensor, rows: Tensor, priors: Tensor, variances: Sequence[float]) -> Tensor:
        if floating_shape("upstream", upstream) != check(rows, priors, variances):
            raise shape_error("upstream", rows.shape, upstream.shape)
        return rows.new_empty(rows.shape)

    def run_backward(upstream: Tensor, rows: Tensor, priors: Tensor, variances: Sequence[float]) -> Tensor:
        out = allocate_backward(upstream, rows, priors, variances)
        return _launch(backward_coding, rows, priors, upstream, variances, out)

    arguments = f"Tensor {rows_name}, Tensor priors, float[] variances"
    op = define(f"{name}({arguments}) -> Tensor", run, allocate)
    backward_op = define(f"{name}_backward(Tensor upstream, {arguments}) -> Tensor", run_backward, allocate_backward)

    def save(ctx: Any, inputs: tuple[Tensor, Tensor, Sequence[float]], output: Tensor) -> None:
        rows, priors, ctx.variances = inputs
        ctx.save_for_backward(rows, priors)

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return backward_op(upstream, *ctx.saved_tensors, ctx.variances), None, None

    run_with_gradient = define_gradient(name, run, save, backward)

    def call(rows: Tensor, priors: Tensor, variances: Sequence[float]) -> Tensor:
        if is_direct(rows, priors):
            if rows.requires_grad:
                return run_with_gradient(rows, priors.detach(), variances)
            return run(rows, priors, variances)
        check(rows, priors, variances)
        if lacks_kernels(**{rows_name: rows}, priors=priors):
            return twin(rows, priors, variances)
        return op(rows, priors.detach(), variances)

    return call


def _launch(
    coding: int, rows: Tensor, priors: Tensor, upstream: Tensor, variances: Sequence[float], out: Tensor
) -> Tensor:
    if rows.ndim <= 3:
        kernels.box_coding(coding, rows, priors, upstream, variances[0], variances[1], out)
    else:
        priors = priors if priors.ndim == 2 else priors.flatten(0, -3)
        _launch(coding, rows.flatten(0, -3), priors, upstream.flatten(0, -3), variances, out.flatten(0, -3))
    return out


_encode = _define_coding("encode", "boxes", reference.encode)
_decode = _define_coding("decode", "offsets", reference.decode)
