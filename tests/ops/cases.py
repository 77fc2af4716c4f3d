"""Calling the ops on a device, comparing their results, and drawing awkward inputs."""

import math
import os

import torch
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.workloads import seeded

NAN, INF = math.nan, math.inf
ON_RUNNER = os.environ.get("SSD_EXT_ISA") == "ptx"
FLOAT_TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
FORCES = ["bipartite", "argmax", "argmax_all", "ties", "none"]
UNUSABLE_BOXES = torch.tensor(
    [
        [0, 0, 0, 0],
        [1, 1, 1, 3],  # no width
        [3, 1, 1, 3],  # inverted in x
        [3, 3, 1, 1],  # inverted twice, so that width x height is positive
        [NAN, 1, 3, 3],
        [1, 1, 3, NAN],
        [1, 1, INF, 3],
        [-INF, -INF, INF, INF],
        [-1e30, -1e30, 1e30, 1e30],  # the area overflows
        [0, 0, 1e-30, 1e-30],  # the area underflows
    ]
)


def moved(tree, target):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), tree)


class Ops:
    """Runs a module's ops on a device. Gradients flow through the copies."""

    def __init__(self, module, device):
        self.module, self.device = module, torch.device(device)

    def __getattr__(self, name):
        op = getattr(self.module, name)
        return lambda *args, **options: moved(op(*moved(args, self.device), **moved(options, self.device)), "cpu")


def floats(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def next_after(value, towards):
    """The neighbouring float32."""
    return torch.nextafter(floats(value), floats(towards)).item()


def assert_same(actual, expected):
    """Equal shapes, types and values, NaN included."""
    assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0, equal_nan=True, check_device=False)


def lattice_boxes(shape, seed, extent=6, spoiled=0.15):
    """Small integer boxes around the origin, so that IoUs tie and land on thresholds. Some are unusable."""
    rng = seeded(seed)
    corner = torch.randint(-extent, extent, (*shape, 2), generator=rng)
    boxes = torch.cat([corner, corner + torch.randint(1, 5, (*shape, 2), generator=rng)], -1).float()
    unusable = UNUSABLE_BOXES[torch.randint(len(UNUSABLE_BOXES), shape, generator=rng)]
    return torch.where(torch.rand(*shape, 1, generator=rng) < spoiled, unusable, boxes)


def tied_scores(shape, seed):
    """A few repeated values, with both zeros, both infinities, a denormal and NaN of both signs."""
    values = floats([0.25, 0.5, 0.75, 1] * 3 + [0.0, -0.0, 0.0, -0.0, -0.5, -2, 1e-42, INF, -INF, NAN, -NAN])
    return values[torch.randint(len(values), shape, generator=seeded(seed + 1))]


seeds = st.integers(0, 2**31)
extents = st.sampled_from([1, 2, 6, 20])
iou_thresholds = st.sampled_from([0.5, 1 / 3, 0.25, 0.2, 0.6, 2 / 3, 0.1, 0.0, 1.0])
batch_sizes = st.sampled_from([2, 1, 3, 0])


def edge_sizes(largest):
    """Sizes on either side of every vector, warp and block width."""
    sizes = {0, *(2**power + step for power in range(1, 13) for step in (-1, 0, 1))}
    return st.sampled_from(sorted(size for size in sizes if size <= largest))


SELECTIONS = {
    "default": {},
    "small_top_k": {"top_k": 9},
    "no_limits": {"top_k": None, "max_detections": 700, "score_threshold": 0.0},
    "agnostic": {"class_agnostic": True, "top_k": 150},
    "best_class": {"best_class_only": True, "iou_threshold": 0.7},
    "confident": {"score_threshold": 0.25, "best_class_only": True, "class_agnostic": True, "max_detections": 10},
}
