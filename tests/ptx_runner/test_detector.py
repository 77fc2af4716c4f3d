"""``ssd train`` and ``ssd predict`` give the CPU's results through the CUDA kernels, on a GPU or the runner."""

import csv
import json
import os
import subprocess
import sys

import _ssd_ext
import pytest
import torch

from benchmarks.checks import assert_lists_close

ON_GPU = torch.cuda.is_available()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ON_GPU and "ptx" not in _ssd_ext.instruction_sets, reason="needs a GPU or the PTX runner"),
]

# Runs each command line, and prints the name of every kernel of ssd_ext that they called.
SCRIPT = """
import json, sys, _ssd_ext
from ssd_detector.cli import main

def noting(name, kernel):
    return lambda *args, **keywords: (called.add(name), kernel(*args, **keywords))[1]

called = set()
vars(_ssd_ext).update({name: noting(name, kernel) for name, kernel in vars(_ssd_ext).items() if callable(kernel)})
assert not any(map(main, json.loads(sys.argv[1])))
print(json.dumps(sorted(called)))
"""


@pytest.fixture
def photographs(shared_data, tmp_path):
    """Twelve of BCCD's, as a VOC data set."""
    for folder in ("Annotations", "JPEGImages"):
        (tmp_path / "data" / folder).mkdir(parents=True)
        for path in sorted((shared_data / "bccd" / folder).iterdir())[:12]:
            (tmp_path / "data" / folder / path.name).write_bytes(path.read_bytes())
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        ("mobilenet", {"match", "multibox_loss", "multibox_loss_backward", "detect"}),
        ("pyramid", {"match_aligned", "focal_loss", "focal_loss_backward", "decode", "decode_backward", "detect"}),
    ],
)
def test_training_and_prediction_equal_the_cpus(photographs, tmp_path, model, kernels):
    pytest.importorskip("tyro")

    def train_and_predict(name, device, isa):
        # Unlike Adam, SGD does not turn the last bits of a gradient near zero into a whole step.
        train = ["train", photographs, "--out", tmp_path / name, "--model", model, "--backbone", "random"]
        train += ["--optimizer", "sgd", "--input-size", 128, "--batch-size", 4, "--epochs", 2, "--workers", 0]
        predict = ["predict", tmp_path / "cpu/last.safetensors", photographs / "JPEGImages", "--json"]
        predict += ["--score-threshold", 0.001, "--max-detections", 50]
        commands = [[*map(str, words), "--device", device, "--precision", "float32"] for words in (train, predict)]
        environment = os.environ | {"SSD_EXT_ISA": isa, "NVIDIA_TF32_OVERRIDE": "0"}
        output = subprocess.check_output(
            [sys.executable, "-c", SCRIPT, json.dumps(commands)], env=environment, text=True
        )
        *lines, called = output.splitlines()
        assert set(json.loads(called)) >= kernels
        with open(tmp_path / name / "metrics.csv", newline="") as file:
            losses = [float(row[key]) for row in csv.DictReader(file) for key in row if key.endswith("_loss")]
        pictures = [json.loads(line) for line in lines if line.startswith("{")]
        return losses, [{key: torch.tensor(found[key]) for key in ("boxes", "scores", "labels")} for found in pictures]

    expected_losses, expected = train_and_predict("cpu", "cpu", "")
    losses, detections = train_and_predict("cuda", *(("cuda", "") if ON_GPU else ("cpu", "ptx")))
    assert len(losses) == 4
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert [len(picture["boxes"]) for picture in detections] == [50] * 12
    for picture in (*detections, *expected):
        picture["boxes"] /= 640  # the check's tolerance is for boxes in 0-1
    assert_lists_close(detections, expected, spare=0.02)  # scores of a barely trained model nearly tie
