"""What release 0.1.0 wrote must open and resume. Its trainer is taken from the repository's history."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from ssd_detector import train, validate
from ssd_detector.model.weights import load_weights
from tests.training.tiny import TINY

RELEASE = "6f8d026"
SCRIPT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import torch
from ssd_detector import train
from ssd_detector.weights import load_weights

run = train(sys.argv[2], sys.argv[3], **json.loads(sys.argv[4]))
images = torch.rand(1, 3, 64, 64) * 255
torch.save((images, load_weights(run.best)(images), load_weights(run.best).priors), run.folder / "outputs.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [TINY, TINY | {"model": "ssd300", "sources": (0,), "optimizer": "sgd", "epochs": 1}]
)
def test_a_released_run_opens_and_resumes(settings, scenes, tmp_path):
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "python"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the released commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "python", scenes, folder, json.dumps(settings)], check=True
    )
    assert json.loads((folder / "settings.json").read_text())["format_version"] == 1

    images, outputs, priors = torch.load(folder / "outputs.pt")
    model = load_weights(folder / "best.safetensors")
    torch.testing.assert_close((model(images), model.priors), (outputs, priors))
    assert validate(folder / "best.safetensors", scenes).to_dict()["images"] == 5

    before = (folder / "metrics.csv").read_text()
    run = train(out=folder, resume=True, epochs=settings["epochs"] + 1)
    assert len(run.history) == settings["epochs"] + 1
    assert (folder / "metrics.csv").read_text().startswith(before)
    assert len(train(scenes, folder, resume=True, **settings | {"epochs": len(run.history)}).history) == len(
        run.history
    )
