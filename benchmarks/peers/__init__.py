"""Other libraries' ways of doing each op's job.

A peer is a function that takes the op's arguments, does its set-up and conversions, and gives a :class:`Contender`.
It uses as many threads as torch does.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The defaults of detect and multiclass_nms.
SCORE_THRESHOLD, TOP_K, IOU_THRESHOLD, MAX_DETECTIONS = 0.01, 400, 0.45, 200


class Contender(NamedTuple):
    run: Callable[[], Any]  # what is timed
    convert: Callable[[Any], Any] = lambda result: result  # to the op's form; a list of dicts for detections


class Peer(NamedTuple):
    function: str  # MODULE.NAME in this package. The module is imported late, since its library may be missing.
    devices: tuple[str, ...] = ("cpu",)


BOTH = ("cpu", "cuda")


def as_padded(items: Tensor | list[Tensor]) -> Tensor:
    return items if isinstance(items, Tensor) else pad_sequence(items, batch_first=True)


def as_lists(boxes: Tensor | list[Tensor], *others: Tensor | list[Tensor]) -> list[list[Tensor]]:
    """Strip the padding."""
    real = [image[:, 2] > image[:, 0] for image in boxes]
    return [[image[mask] for image, mask in zip(items, real, strict=True)] for items in (boxes, *others)]


def shifted_apart(boxes: Tensor, idxs: Tensor) -> Tensor:
    """Give each class its own square of the plane, for libraries that know no classes."""
    per_row = int(idxs.max().sqrt()) + 1
    return boxes + torch.stack([idxs % per_row, idxs // per_row], 1).repeat(1, 2) * (boxes.max() - boxes.min() + 1)


def with_backward(loss: Callable[..., Any], *args: Any, differentiable: int = 2) -> Contender:
    """Runs to the loss's terms, and to the gradients of their sum in the first ``differentiable`` arguments."""
    leaves = [tensor.detach().requires_grad_() for tensor in args[:differentiable]]

    def run() -> tuple[Tensor, ...]:
        result = loss(*leaves, *args[differentiable:])
        terms, total = ([result], result) if isinstance(result, Tensor) else (result, reduce(add, result))
        gradients = torch.autograd.grad(total.sum() if total.ndim else total, leaves)
        return *(term.detach() for term in terms), *gradients

    return Contender(run)
