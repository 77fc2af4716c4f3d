"""Exported programs give the ops' results, on input other than that which they were exported with."""

import io
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ssd_ext
from ssd_ext import Detections
from tests.ops.calls import OPS, as_leaves, assert_agree, outcome, sample
from tests.ops.cases import assert_same, lattice_boxes, tied_scores

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args):
        return self.function(*args)


def in_onnxruntime(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return lambda arrays: session.run(None, dict(zip([i.name for i in session.get_inputs()], arrays, strict=True)))


def in_openvino(model, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # or importing openvino sends a usage report
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    return lambda arrays: compiled(arrays).to_tuple()


def to_onnx(function, args, dynamic=True):
    pytest.importorskip("onnxscript")
    shapes = [[[Dim.AUTO] * arg.ndim for arg in args]] if dynamic else None
    table = ssd_ext.onnx_translations()
    program = torch.onnx.export(
        Calling(function).eval(), (list(args),), dynamic_shapes=shapes, custom_translation_table=table, verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    return program.model_proto.SerializeToString()


def loaded(runtime, model):
    run = runtime(model)
    return lambda *args: [torch.tensor(array) for array in run([arg.contiguous().numpy() for arg in args])]


every_runtime = pytest.mark.parametrize("runtime", [in_onnxruntime, in_openvino])


def test_openvino_pads_few_detections_in_bfloat16():
    """That is its default on CPUs that have the type. On others it takes float32 all the same."""
    boxes = torch.tensor([[[0.0, 0, 2, 2], [0, 0, 2, 2], [4, 4, 6, 6]]])
    scores = torch.tensor([[[0.5, 0], [0.75, 0], [0, 0.25]]])
    model = to_onnx(lambda *args: tuple(ssd_ext.multiclass_nms(*args, max_detections=5)), (boxes, scores), False)
    found = Detections(*loaded(lambda model: in_openvino(model, "bf16"), model)(boxes, scores))
    assert found.counts.tolist() == [2]
    assert found.indices.tolist() == [[1, 2, -1, -1, -1]]
    assert found.scores.tolist() == [[0.75, 0.25, 0, 0, 0]]


def both_nms(boxes, scores, idxs):
    return *(ssd_ext.nms(boxes, scores, t) for t in (0.0, 1 / 3, 1.0)), ssd_ext.batched_nms(boxes, scores, idxs, 0.5)


def awkward_candidates(count):
    return lattice_boxes((count,), count, extent=3), tied_scores((count,), count), torch.arange(count) % 3 * 1000 - 7


@pytest.fixture(scope="module")
def nms_model():
    return to_onnx(both_nms, awkward_candidates(9))


@every_runtime
def test_onnx_nms_is_exact_on_ties_and_unusable_boxes(nms_model, runtime):
    run = loaded(runtime, nms_model)
    for count in (300, 0, 1, 40):
        assert_same(run(*awkward_candidates(count)), both_nms(*awkward_candidates(count)))


def every_selection(boxes, scores):
    selections = [
        {"score_threshold": -1.0, "iou_threshold": 0.5, "top_k": 9},
        {"class_agnostic": True, "top_k": None, "iou_threshold": 0.25, "max_detections": 7},
        {"best_class_only": True, "score_threshold": 0.25},
    ]
    return [ssd_ext.multiclass_nms(boxes, scores, **options) for options in selections]


def awkward_head(batch, priors, classes):
    return lattice_boxes((batch, priors), priors, extent=3), tied_scores((batch, priors, classes), priors)


@pytest.fixture(scope="module")
def multiclass_model():
    return to_onnx(every_selection, awkward_head(2, 9, 3))


@every_runtime
def test_onnx_multiclass_nms_is_exact_on_ties_and_unusable_boxes(multiclass_model, runtime):
    run = loaded(runtime, multiclass_model)
    boxes, scores = awkward_head(2, 30, 2)
    for args in (awkward_head(3, 200, 5), awkward_head(1, 1, 1), (boxes, torch.full_like(scores, -5))):
        assert_same(run(*args), every_selection(*args))


def every_detection(logits, offsets, priors, sizes):
    option_sets = [
        {"image_size": sizes, "variances": (0.2, 0.1)},
        {"image_size": (logits.shape[0] - 2, 0.5), "activation": "sigmoid", "max_detections": 20, "top_k": None},
    ]
    return [ssd_ext.detect(logits, offsets, priors, **options) for options in option_sets]


@pytest.fixture(scope="module")
def detect_model():
    logits, offsets, priors = sample("detect", columns=5, seed=1)
    return to_onnx(every_detection, (logits.repeat(2, 1, 1), offsets.repeat(2, 1, 1), priors, torch.ones(6, 2)))


@every_runtime
def test_onnx_detect(detect_model, runtime):
    args = (*sample("detect"), torch.tensor([[1, 0.5], [0.25, 1], [2, 2]]))
    outputs = loaded(runtime, detect_model)(*args)
    for place, expected in enumerate(every_detection(*args)):
        assert_agree("detect", Detections(*outputs[5 * place :][:5]), expected)


@every_runtime
def test_onnx_with_fixed_shapes_half_precision_and_priors_for_each_image(runtime):
    def function(logits, offsets, priors):
        return ssd_ext.decode(30 * offsets, priors, (0.5, 0.25)), ssd_ext.detect(logits.half(), offsets, priors)

    logits, offsets, priors = sample("detect")
    args = logits.half().float(), offsets, priors * torch.tensor([1.0, 2, 3])[:, None, None]
    decoded, *found = loaded(runtime, to_onnx(function, args, dynamic=False))(*args)
    assert_agree("decode", decoded, function(*args)[0])
    assert_agree("detect", Detections(*found), function(*args)[1])


def test_onnx_refuses_what_it_cannot_compute():
    boxes, scores = sample("multiclass_nms")
    with pytest.raises(torch.onnx.OnnxExporterError, match="float64"):
        to_onnx(ssd_ext.multiclass_nms, (boxes.double(), scores))
    with pytest.raises(torch.onnx.OnnxExporterError, match="no Soft-NMS"):
        to_onnx(lambda *args: ssd_ext.multiclass_nms(*args, soft="linear"), (boxes, scores))


@pytest.mark.parametrize("name", OPS)
def test_a_saved_program_keeps_the_result_and_the_gradient(name):
    op, file = getattr(ssd_ext, name), io.BytesIO()
    torch.export.save(torch.export.export(Calling(op), (as_leaves(name, sample(name)),)), file)
    file.seek(0)
    program, args = torch.export.load(file).module(), sample(name, seed=1)
    assert type(program(args)) is type(op(*args))
    assert_same(tree_leaves(outcome(lambda *args: program(args), name, args)), outcome(op, name, args))


def test_the_manuals_examples(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    setup, onnx, *programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": __name__}
    exec(setup + onnx, names)
    expected = names["model"](*names["example"])
    assert_close(loaded(in_onnxruntime, "postprocess.onnx")(*names["example"]), list(expected), rtol=1e-5, atol=1e-4)
    for program in programs:
        exec(program, names)
        assert_same(names.pop("found"), expected)
