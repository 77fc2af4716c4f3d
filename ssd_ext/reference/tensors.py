"""Types, padding and ordering that the twins share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def real_type(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def as_padded(items: Tensor | Sequence[Tensor], item_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Give ``[B, G, *item_shape]`` with G >= 1, so that reductions and gathers over G are defined."""
    if not isinstance(items, Tensor):
        if len(items) == 0:
            return torch.zeros(0, 1, *item_shape, device=device)
        dtype = real_type(*items) if item_shape else torch.int64
        items = pad_sequence([item.reshape(-1, *item_shape).to(dtype) for item in items], batch_first=True)
    return items if items.shape[1] else items.new_zeros(len(items), 1, *item_shape)


def best_first(scores: Tensor) -> Tensor:
    """Order the last axis: NaN, then descending, with ties to the lower index."""
    return (scores + 0).argsort(dim=-1, descending=True, stable=True)  # adding 0 turns -0 into 0


def true_positions(mask: Tensor, width: int | None = None) -> tuple[Tensor, Tensor]:
    """List each row's first ``width`` true positions (default: all), padded with 0, and say which are real."""
    counts = mask.sum(1)
    longest = int(counts.max()) if len(counts) else 0
    width = longest if width is None else width
    real = torch.arange(max(longest, width), device=mask.device) < counts[:, None]
    positions = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, mask.nonzero()[:, 1])
    return positions[:, :width], real[:, :width]
