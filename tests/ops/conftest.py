import pytest
import torch

import ssd_ext
from ssd_ext import reference
from tests.ops.cases import Ops

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def kernels(device):
    """The public ops on each device, taking and giving CPU tensors."""
    return Ops(ssd_ext, device)


@pytest.fixture(scope="session", params=[*DEVICES, "twin"])
def ops(request):
    """Like ``kernels``, and the twins too: for results that come from the definition."""
    return Ops(reference, "cpu") if request.param == "twin" else Ops(ssd_ext, request.param)
