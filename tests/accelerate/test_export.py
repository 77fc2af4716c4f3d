"""An accelerated model still exports to ONNX."""

import pytest
import torch

import ssd_ext
from benchmarks.recipes import recipe
from tests.accelerate.models import assert_same, batch, build, infer

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_runs_like(path, stock):
    """On another picture than the one that was exported."""
    image = batch(1)[0][0]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    assert_same([torch.from_numpy(output) for output in outputs], list(infer(stock, [image])[0].values()))


def test_ssd_with_the_translations(tmp_path):
    pytest.importorskip("onnxscript")
    fast, stock = ssd_ext.accelerate(build("ssd")), build("ssd")
    fast.detections_per_img = stock.detections_per_img = 120  # more than survive, so that the count varies
    recipe("Export to ONNX").export(fast, batch()[0][0], tmp_path / "model.onnx")
    assert_runs_like(tmp_path / "model.onnx", stock)


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
def test_the_tracing_exporter(tmp_path, family):
    fast = ssd_ext.accelerate(build(family)).eval()
    torch.onnx.export(fast, (batch()[0][:1],), tmp_path / "model.onnx", dynamo=False)
    assert_runs_like(tmp_path / "model.onnx", build(family))
