"""Reuses the memory of a large CPU gradient from one training step to the next.

The C allocator returns a block of this size to the system at once, and having its pages cleared and mapped again costs
more than the loss does. So the last block that was freed is kept. A block is never shared by two live tensors.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST, _LARGEST = 2**25, 2**29  # bytes: glibc recycles smaller blocks itself, and larger ones are too much to hold
_ALIGNMENT = 64
_spare: deque[np.ndarray] = deque(maxlen=1)


def empty_gradient(logits: Tensor) -> Tensor:
    """Allocate a dense gradient in the layout of ``[B, P, C]`` logits, so that the layer before need not copy it."""
    _, prior_stride, column_stride = logits.stride()
    by_column = prior_stride == 1 and column_stride != 1
    return logits.new_empty(*logits.mT.shape).mT if by_column else logits.new_empty(*logits.shape)


def empty_recycled(like: Tensor) -> Tensor:
    """Stand in for ``like``, a fresh dense tensor whose pages have not been touched."""
    size = like.nbytes
    if not (like.is_cpu and _SMALLEST <= size <= _LARGEST):
        return like
    try:
        block = _spare.pop()
    except IndexError:
        block = np.empty(0, np.uint8)
    if not size + _ALIGNMENT <= len(block) <= 2 * size:
        block = np.empty(size + _ALIGNMENT, np.uint8)
    lease = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(lease, _spare.append, block)  # the storage owns the lease
    return like.new_empty(0).set_(torch.from_numpy(lease).untyped_storage(), 0, like.shape, like.stride())
