"""What the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data that SSD_TEST_DATA names."""
    if not os.environ.get("SSD_TEST_DATA"):
        pytest.skip("SSD_TEST_DATA is not set")
    return Path(os.environ["SSD_TEST_DATA"])


@pytest.fixture
def set_threads():
    """``torch.set_num_threads``, undone after the test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
