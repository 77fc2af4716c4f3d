import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import ssd_detector
from ssd_detector import UserError, export, predict
from ssd_detector.cli import main
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import load_weights
from ssd_ext import Detections


@pytest.fixture(scope="module")
def exported(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "new" / "model.onnx"
    assert main(["export", str(weights), "--out", str(path)]) == 0
    return path


def run(path, pictures):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(["boxes", "scores", "labels", "counts"], {"images": np.stack(pictures)})
    boxes, scores, labels, counts = map(torch.from_numpy, outputs)
    padding = torch.arange(scores.shape[1]) >= counts[:, None]
    assert not boxes[padding].any()
    assert not scores[padding].any()
    assert torch.equal(labels == -1, padding)
    return Detections(boxes, scores, labels, labels, counts).to_list()


def assert_agrees(path, weights, pictures, **options):
    expected = predict(weights, pictures, device="cpu", **options)
    for found, wanted in zip(run(path, pictures), expected, strict=True):
        torch.testing.assert_close(found["labels"], wanted["labels"])
        torch.testing.assert_close(found["scores"], wanted["scores"], rtol=0, atol=2e-4)
        torch.testing.assert_close(found["boxes"], wanted["boxes"], rtol=0, atol=0.05)
    return [len(wanted["boxes"]) for wanted in expected]


def share_in_common(path, weights, pictures):
    """torch and onnxruntime round a few resized pixels to neighbouring bytes, which can flip a borderline detection."""
    common = total = 0
    for found, wanted in zip(run(path, pictures), predict(weights, pictures, device="cpu"), strict=True):
        same = found["labels"][:, None] == wanted["labels"]
        same &= (found["scores"][:, None] - wanted["scores"]).abs() < 0.01
        same &= (found["boxes"][:, None] - wanted["boxes"]).abs().amax(2) < 0.5
        common, total = common + same.any(1).sum().item(), total + max(same.shape)
    return common / total


def test_is_one_standard_file(exported):
    model = onnx.load(exported)
    onnx.checker.check_model(model, full_check=True)
    assert list(exported.parent.iterdir()) == [exported]
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["class_names"] == ["cat", "Bär", "狗"]
    assert str(Path(ssd_detector.__file__).parent).encode() not in exported.read_bytes()


@pytest.mark.parametrize("count", [1, 3])
def test_agrees_at_any_batch_size(exported, weights, photo, count):
    assert min(assert_agrees(exported, weights, [photo(seed, (128, 96)) for seed in range(count)])) > 0


def test_agrees_on_a_blank_picture(exported, weights):
    assert_agrees(exported, weights, [Image.new("RGB", (640, 480), "grey")])


@pytest.mark.parametrize("size", [(333, 250), (50, 70)])
def test_agrees_at_any_picture_size(exported, weights, photo, size):
    assert share_in_common(exported, weights, [photo(seed, size) for seed in range(4)]) > 0.95


def test_agrees_on_bccd(exported, weights, shared_data):
    pictures = [Image.open(path) for path in sorted((shared_data / "bccd").rglob("*.jpg"))[:8]]
    assert share_in_common(exported, weights, pictures) > 0.95


def test_limits_and_a_checkpoints_kind_of_resizing(weights, photo, tmp_path):
    model = load_weights(weights)
    model.spec = replace(model.spec, preprocessing=replace(model.spec.preprocessing, antialias=False))
    options = {"score_threshold": 0.0, "top_k": 12, "iou_threshold": 0.3, "max_detections": 15}
    path = export(model, tmp_path / "model.onnx", **options)
    assert assert_agrees(path, model, [photo(0, (333, 250)), photo(1, (333, 250))], **options) == [15, 15]


def test_vgg(photo, tmp_path):
    torch.manual_seed(0)
    model = SSD(standard_spec("ssd300", ["a", "b"], input_size=(64, 80)))
    for head in model.score_heads:
        head.weight.data *= 10
    options = {"score_threshold": 0.01, "max_detections": 10}
    path = export(model, tmp_path / "model.onnx", **options)
    assert assert_agrees(path, model, [photo(seed, (80, 64)) for seed in range(3)], **options) == [10] * 3
    path.unlink()


def test_fixed_size_and_no_detections_at_all(weights, photo, tmp_path):
    path = export(weights, tmp_path / "model.onnx", resize=False, score_threshold=1.0)
    assert "Resize" not in {node.op_type for node in onnx.load(path).graph.node}
    assert assert_agrees(path, weights, [photo(0, (128, 96))] * 2, score_threshold=1.0) == [0, 0]


def test_never_overwrites_the_weights(weights):
    with pytest.raises(UserError, match=r"must end in \.onnx"):
        export(weights, weights)
