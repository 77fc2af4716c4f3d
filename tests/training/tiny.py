"""Training settings that take about a second."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from ssd_detector.data import Sample
from ssd_detector.training.crops import training_crops

TINY = {"backbone": "random", "input_size": (64,), "sources": (0, 1), "epochs": 3, "batch_size": 4, "device": "cpu"}
PYRAMID = {name: value for name, value in TINY.items() if name != "sources"}


def crops_of(boxes, size=(100, 100), count=1, labels=None, tile=None):
    """The training crops of pictures that exist on paper only."""
    flags, labels = np.zeros(len(boxes), bool), np.array(labels or [1] * len(boxes))
    return training_crops([Sample(Path("a.jpg"), *size, np.float32(boxes), labels, flags, flags)] * count, tile)


def as_arguments(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(load_file(first), load_file(second), **(tolerances or {"rtol": 0, "atol": 0}))
