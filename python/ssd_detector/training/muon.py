"""Muon (Jordan et al., 2024): step along a layer's momentum with all its singular values made about equal.

New layers learn far faster that way than under AdamW. ``torch.optim.Muon`` takes no convolutions, and under a gradient
scaler it would wait for the GPU.
"""

import math

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # a polynomial that pushes singular values in (0, 1] towards 1
_ITERATIONS = 5
_ADAM_RMS = 0.2  # the usual size of AdamW's steps, so that one learning rate serves both


@torch.no_grad()
def muon_step(weight: Tensor, momentum: Tensor, rate: float, weight_decay: float) -> None:
    """Update a ``[outputs, ...]`` kernel in place."""
    assert weight.grad is not None
    # Nesterov's look ahead. A gradient that overflowed float16 is left out, as it was from the momentum.
    matrix = momentum.lerp(weight.grad.nan_to_num(0, 0, 0), 0.1).flatten(1)
    direction = orthogonalise(matrix).view(weight.shape)
    weight.mul_(1 - rate * weight_decay).sub_(direction, alpha=rate * _ADAM_RMS * math.sqrt(max(matrix.shape)))


def orthogonalise(matrix: Tensor) -> Tensor:
    """A matrix with the same singular vectors, and singular values near 1. Zero stays zero."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
