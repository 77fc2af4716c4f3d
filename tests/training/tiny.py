"""Training settings that take about a second."""

import torch
from safetensors.torch import load_file

TINY = {"backbone": "random", "input_size": (64,), "sources": (0, 1), "epochs": 3, "batch_size": 4, "device": "cpu"}


def as_arguments(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(load_file(first), load_file(second), **(tolerances or {"rtol": 0, "atol": 0}))
