"""The ways that a call can take besides the direct one: the twin, the compiler, and the self-check."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ssd_ext
from benchmarks import workloads
from ssd_ext import dispatch
from tests.ops.calls import DIFFERENTIABLE_ARGUMENTS, OPS, as_leaves, outcome, sample
from tests.ops.cases import assert_same


@pytest.mark.parametrize(("device_type", "remedy"), [("mps", "to the CPU"), ("cuda", "SSD_EXT_CUDA=ON")])
def test_a_device_without_kernels_warns_once(monkeypatch, device_type, remedy):
    monkeypatch.setattr(dispatch, "_HAS_CUDA_KERNELS", False)
    monkeypatch.setattr(dispatch, "_warned_device_types", set())
    monkeypatch.setattr(ssd_ext.reference, "box_iou", lambda a, b: "the twin's result")
    with FakeTensorMode():
        boxes = torch.empty(3, 4, device=device_type)
        with pytest.warns(UserWarning, match=f"no kernels for {device_type}.*{remedy}"):
            assert ssd_ext.box_iou(boxes, boxes) == "the twin's result"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ssd_ext.box_iou(boxes, boxes)


@pytest.mark.parametrize("name", OPS)
def test_without_kernels_every_op_gives_its_twins_result(monkeypatch, name):
    for module in ("box_coding", "detection", "loss", "matching", "mining", "overlap", "suppression"):
        monkeypatch.setattr(f"ssd_ext.{module}.is_direct", lambda *tensors: False)
        monkeypatch.setattr(f"ssd_ext.{module}.lacks_kernels", lambda **tensors: True)
        monkeypatch.setattr(f"ssd_ext.{module}.kernels", None)
    args = sample(name)
    assert_same(outcome(getattr(ssd_ext, name), name, args), outcome(getattr(ssd_ext.reference, name), name, args))


@pytest.mark.parametrize("name", DIFFERENTIABLE_ARGUMENTS)
def test_a_second_derivative_is_refused(device, name):
    args = as_leaves(name, sample(name, device))
    result = getattr(ssd_ext, name)(*args)[0]
    (gradient,) = torch.autograd.grad(result.sum(), args[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.slow
def test_lists_of_targets_and_image_sizes_compile_once():
    def step(logits, offsets, priors, boxes, labels, images):
        found = ssd_ext.detect(logits, offsets, priors, image_size=images.shape)
        return ssd_ext.multibox_loss(logits, offsets, priors, boxes, labels), found

    def inputs(counts, size):
        targets = [workloads.random_targets(1, (count, count), 20, seed=count) for count in counts]
        return *sample("detect"), [t.boxes[0] for t in targets], [t.labels[0] for t in targets], torch.empty(size)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    first, second = inputs((5, 6, 7), (8, 9)), inputs((9, 2, 11), (12, 10))
    assert_same(compiled(*first), step(*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(*second), step(*second))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_the_compiler_stays_out_of_the_kernel_after_a_graph_break():
    torch.compiler.reset()
    args = sample("nms")
    assert_same(torch.compile(lambda *args: ssd_ext.nms(*args), backend="eager")(*args), ssd_ext.nms(*args))


@pytest.mark.slow
def test_the_self_check_passes_every_op():
    report = subprocess.run([sys.executable, "-m", "ssd_ext"], capture_output=True, text=True, check=True).stdout
    assert {line.split()[0] for line in report.splitlines() if line.endswith(" ok")} == set(OPS)


@pytest.mark.slow
def test_an_unknown_instruction_set_is_named():
    command = [sys.executable, "-c", "import ssd_ext"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SSD_EXT_ISA": "mmx"})
    assert result.returncode != 0
    assert "SSD_EXT_ISA is 'mmx'" in result.stderr
