"""A sample call of each op, for the self-check and for the tests that all ops share.

Each module here has the name of one in ``ssd_ext.ops``, and a dict ``SAMPLES`` with an entry for each of its ops.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scene(NamedTuple):
    """The tensors from which samples take their arguments. Coordinates are in about 0-1."""

    priors: Tensor  # [P, 4]
    boxes: Tensor  # [B, G, 4], padded with zeros
    labels: Tensor  # [B, G], from 1 to C - 1
    matches: Tensor  # [B, P], of those priors and boxes
    logits: Tensor  # [B, P, C]
    scores: Tensor  # [B, P, C], their softmax
    offsets: Tensor  # [B, P, 4]
    predicted: Tensor  # [B, P, 4], those offsets decoded
    candidates: Tensor  # [N, 4], for NMS
    candidate_scores: Tensor  # [N]


class Sample(NamedTuple):
    arguments: Callable[[Scene], tuple[Any, ...]]
    # Sets of keywords that each change the result. Together they give every option a value other than its default.
    options: Callable[[Scene], list[dict[str, Any]]] = lambda scene: []
    differentiable: int = 0  # how many arguments, from the first, get a gradient
    exact: bool = True  # false if exp, log or a sum can make the last bits differ from the twin's
    per_image: bool = True  # the first axis of each result is the batch
    fixed_shape: bool = True  # false if the result's shape depends on the data, so that the op waits for a GPU

    def outcome(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Give the op's result, followed by its gradients if it has any."""
        if not self.differentiable:
            return op(*args, **options)
        leaves = [tensor.detach().requires_grad_() for tensor in args[: self.differentiable]]
        result = op(*leaves, *args[self.differentiable :], **options)
        results = [result] if isinstance(result, Tensor) else list(result)
        upstream = [result.detach() if result.ndim else torch.ones_like(result) for result in results]
        return *(result.detach() for result in results), *torch.autograd.grad(results, leaves, upstream)


def all_samples() -> dict[str, Sample]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {name: sample for module in modules for name, sample in module.SAMPLES.items()}
