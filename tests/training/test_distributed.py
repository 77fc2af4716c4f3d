import json
import subprocess
import sys

import pytest
import torch

from ssd_detector import train, validate
from ssd_detector.model.weights import load_weights
from tests.training.tiny import PYRAMID, TINY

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

plots.plot_precision_recall = lambda scores, names, epoch, path: path.write_text(json.dumps(scores.to_dict()))
train(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
"""


def torchrun(script, data, folder, settings):
    (folder / "script.py").write_text(script)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", folder / "script.py", data, folder / "two", json.dumps(settings)]
    subprocess.run([*launcher, *arguments], check=True, timeout=600)


@pytest.mark.slow
def test_two_processes_train_and_validate_as_one(scenes, tmp_path):
    torchrun(SCRIPT, scenes, tmp_path, SETTINGS)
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


SLOW_RANK_0 = """
import json, sys, time
from datetime import timedelta
import torch
from ssd_detector import train
from ssd_detector.training import plan

torch.distributed.init_process_group("gloo")
torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
load = plan.load_dataset
plan.load_dataset = lambda data: time.sleep(9) or load(data)
train(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
"""


@pytest.mark.slow
def test_a_pyramid_trains_in_two_processes_after_a_check_that_outlasts_their_timeout(scenes, tmp_path):
    torchrun(SLOW_RANK_0, scenes, tmp_path, PYRAMID | {"epochs": 1})
    assert load_weights(tmp_path / "two" / "last.safetensors").spec.is_pyramid
