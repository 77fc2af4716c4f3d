import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import ssd_detector
from ssd_detector import Detector, UserError, export, predict, validate
from ssd_detector.cli import main
from ssd_detector.data.pixels import stretch
from ssd_detector.model.network import SSD
from ssd_detector.model.provenance import Provenance
from ssd_detector.model.spec import pyramid_spec, standard_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.export import OPSET
from ssd_detector.tools.onnx_input import input_graph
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
    assert [side.dim_value for side in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [0, 96, 128, 3]
    assert predict(path, photo())[0]["names"] == []
    assert assert_agrees(path, weights, [photo(0, (128, 96))] * 2, score_threshold=1.0) == [0, 0]


def test_a_pyramid_that_was_trained_on_crowds(photo, tmp_path):
    torch.manual_seed(0)
    model = SSD(pyramid_spec(["a", "b"], (128, 160)))
    model.provenance = Provenance(trained_on=frozenset({"0" * 16}), most_objects=150)
    for head in model.score_heads:
        head.weight.data *= 10
    path = export(model, tmp_path / "model.onnx", score_threshold=0.001, iou_threshold=1.0)
    (found,) = predict(path, photo(size=(160, 128)))
    (wanted,) = predict(model, photo(size=(160, 128)), score_threshold=0.001, iou_threshold=1.0, device="cpu")
    assert set(wanted["labels"].tolist()) == {1, 2}
    torch.testing.assert_close(found["scores"], wanted["scores"][:300], rtol=0, atol=1e-5)
    assert found["labels"][0] == wanted["labels"][0]
    assert Detector(path).model.trained_on == {"0" * 16}


def test_a_users_files_are_not_replaced(weights, exported, tmp_path):
    with pytest.raises(UserError, match=r"must end in \.onnx"):
        export(weights, weights)
    foreign = onnx.load(exported)
    del foreign.metadata_props[:]
    for content in (weights.read_bytes(), foreign.SerializeToString(), b"notes"):
        (path := tmp_path / "mine.onnx").write_bytes(content)
        with pytest.raises(UserError, match="not written by `ssd export`; name another file"):
            export(weights, path)
        assert path.read_bytes() == content
        with pytest.raises(UserError, match=r"not an ONNX file|not written by `ssd export`"):
            Detector(path)


@pytest.fixture(scope="module")
def openvino():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)  # or importing openvino sends a usage report
        module = pytest.importorskip("openvino")
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        core = module.Core()
        yield lambda content: core.compile_model(core.read_model(content), "CPU", settings)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("antialias", [True, False])
def test_every_runtime_resizes_as_torch_does(request, runtime, antialias):
    spec = standard_spec("mobilenet", ["a"], input_size=(64, 96))
    spec = replace(spec, preprocessing=replace(spec.preprocessing, antialias=antialias))
    graph = onnx.parser.parse_graph(input_graph(spec, resize=True))
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    if runtime == "openvino":
        resize = request.getfixturevalue("openvino")(model.SerializeToString())
    else:
        resize = partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None)
    for size in [(64, 96), (1, 1), (50, 77), (128, 192), (480, 640), (1001, 30)]:
        noise = np.random.default_rng(0).integers(0, 256, (2, *size, 3), dtype=np.uint8)
        wanted = stretch(torch.tensor(noise[1]).permute(2, 0, 1), (64, 96), antialias=antialias)
        errors = (torch.tensor(resize({"images": noise})[0][1]) - wanted).abs()
        assert errors.max() <= 1  # torch rounds the weights of bytes to 16 bits
        assert errors.mean() < 0.02


def test_openvino_finds_what_onnxruntime_finds(exported, openvino, photo):
    model, session = openvino(exported.read_bytes()), onnxruntime.InferenceSession(exported)
    for pictures in ([photo(0, (640, 480)), photo(1, (640, 480))], [Image.new("RGB", (50, 70), "grey")]):
        inputs = {"images": np.stack(pictures)}
        for found, wanted in zip(model(inputs).to_tuple(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, wanted, atol=0.05)


def test_predict_runs_the_file(ssd, exported, weights, photo, tmp_path):
    pictures = [photo(0, (333, 250)), photo(1, (50, 70))]
    for found, picture in zip(predict(exported, pictures), pictures, strict=True):
        torch.testing.assert_close(
            {name: found[name] for name in ("boxes", "scores", "labels")}, *run(exported, [picture])
        )
    everything = predict(exported, pictures[0])[0]["scores"]
    assert torch.equal(predict(exported, pictures[0], score_threshold=0.5)[0]["scores"], everything[everything > 0.5])
    assert torch.equal(predict(exported, pictures[0], max_detections=2)[0]["scores"], everything[:2])
    assert len(predict(exported, pictures[0], tile=128)[0]["scores"]) > len(everything)


@pytest.mark.parametrize(
    "options", [{"score_threshold": 0.1}, {"iou_threshold": 0.6}, {"max_detections": 201}, {"precision": "float16"}]
)
def test_options_that_the_file_cannot_honour_are_refused(exported, options):
    with pytest.raises(UserError, match=str(*options)):
        Detector(exported, **options)


def test_val_scores_the_file_and_says_that_its_threshold_is_high(ssd, exported, weights, labelled):
    status, out, err = ssd("val", exported, labelled, "--json")
    assert status == 0
    assert json.loads(out[0])["ap50"] == pytest.approx(validate(weights, labelled, score_threshold=0.3).ap50, abs=0.03)
    assert "only scores above 0.3" in err[0]


def test_a_new_export_replaces_the_old_and_a_full_one_is_reported(weights, exported, photo, tmp_path):
    path = export(weights, shutil.copy(exported, tmp_path), max_detections=3)
    with pytest.warns(UserWarning, match="has room for 3 detections"):
        assert len(predict(path, photo())[0]["boxes"]) == 3
