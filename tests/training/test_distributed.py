import json
import subprocess
import sys

import pytest
import torch

from ssd_detector import train, validate
from ssd_detector.model.weights import load_weights
from tests.training.tiny import TINY

# VGG has no batch normalisation, which would depend on how a batch is shared. An odd batch is shared unevenly.
SETTINGS = TINY | {
    "model": "ssd300",
    "sources": (0,),
    "epochs": 1,
    "batch_size": 5,
    "optimizer": "sgd",
    "precision": "float32",
}
SCRIPT = """
import json, sys
from ssd_detector import train
from ssd_detector.training import plots

plots.plot_precision_recall = lambda scores, epoch, path: path.write_text(json.dumps(scores.to_dict()))
train(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
"""


@pytest.mark.slow
def test_two_processes_train_and_validate_as_one(scenes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*torchrun, tmp_path / "script.py", scenes, tmp_path / "two", json.dumps(SETTINGS)], check=True, timeout=600
    )
    one = train(scenes, tmp_path / "one", **SETTINGS)
    untrained = train(scenes, tmp_path / "none", learning_rate=0, **SETTINGS)

    paths = (untrained.last, one.last, tmp_path / "two" / "last.safetensors")
    start, alone, together = (torch.nn.utils.parameters_to_vector(load_weights(path).parameters()) for path in paths)
    assert (together - alone).norm() < 0.002 * (alone - start).norm()
    row = (tmp_path / "two" / "metrics.csv").read_text().splitlines()[1].split(",")
    assert float(row[1]) == pytest.approx(one.history[0]["classification_loss"], rel=1e-4)

    shared = json.loads((tmp_path / "two" / "precision_recall.png").read_text())
    expected = validate(paths[2], scenes, device="cpu").to_dict()
    assert shared["images"] == 5
    assert sum(result["detections"] for result in shared["classes"].values()) > 0
    assert shared["classes"] == {name: pytest.approx(result, abs=1e-3) for name, result in expected["classes"].items()}
