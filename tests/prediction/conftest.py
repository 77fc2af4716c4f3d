import numpy as np
import pytest
import torch
from PIL import Image

from ssd_detector import predict
from ssd_detector.cli import main
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import save_weights


@pytest.fixture(scope="session")
def photo():
    """Makes smooth random pictures, which survive compression."""

    def make(seed=0, size=(160, 120)):
        coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)

    return make


@pytest.fixture(scope="session")
def weights(tmp_path_factory, photo):
    """An untrained detector whose few detections depend on the picture."""
    torch.manual_seed(0)
    model = SSD(standard_spec("mobilenet-small", ["cat", "Bär", "狗"], input_size=(96, 128), sources=[0, 1]))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.bias.data.fill_(1.5)  # Nearly linear: a deep random network would magnify every rounding error.
            layer.weight.data.fill_(0.5)
    with torch.no_grad():
        pixels = torch.stack([torch.tensor(np.array(photo(seed, (128, 96)))).permute(2, 0, 1) for seed in range(8)])
        model(pixels)
        for head in model.score_heads:
            head.weight -= head.weight.mean((1, 2, 3), keepdim=True)
            head.weight *= 15
    path = tmp_path_factory.mktemp("weights") / "best.safetensors"
    save_weights(model, path)
    return path


@pytest.fixture
def ssd(capfd):
    """Runs the command line, and gives its status and its lines on stdout and stderr."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return status, out.splitlines(), err.splitlines()

    return run


@pytest.fixture(scope="session")
def labelled(tmp_path_factory, weights, photo):
    """A data set whose one split, val, has six pictures, labelled with the detections of `weights`."""
    folder = tmp_path_factory.mktemp("labelled")
    predict(weights, [photo(seed) for seed in range(6)], labels=folder, device="cpu")
    (folder / "data.yaml").write_text((folder / "data.yaml").read_text().replace("train:", "val:"))
    return folder
