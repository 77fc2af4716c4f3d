"""Where a call goes on a device without kernels, under torch.func and the compiler, and in the self-check."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ssd_ext
from benchmarks import workloads
from ssd_ext import dispatch
from tests.ops.calls import (
    DIFFERENTIABLE_ARGUMENTS,
    OPS,
    Recorder,
    as_leaves,
    assert_agree,
    outcome,
    sample,
    sample_options,
)
from tests.ops.cases import assert_same


@pytest.mark.parametrize(("device_type", "remedy"), [("mps", "to the CPU"), ("cuda", "SSD_EXT_CUDA=ON")])
def test_a_device_without_kernels_warns_once(monkeypatch, device_type, remedy):
    monkeypatch.setattr(dispatch, "_HAS_CUDA_KERNELS", False)
    monkeypatch.setattr(dispatch, "_warned_device_types", set())
    op = dispatch.define(
        f"only_twin_{device_type}(Tensor a) -> Tensor out",
        check=lambda args: None,
        allocate=pytest.fail,
        run=pytest.fail,
        twin=lambda a: "the twin's result",
    )
    with FakeTensorMode():
        boxes = torch.empty(3, 4, device=device_type)
        with pytest.warns(UserWarning, match=f"no kernels for {device_type}.*{remedy}"):
            assert op(boxes) == "the twin's result"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            op(boxes)


@pytest.mark.filterwarnings("ignore:This build of ssd_ext has no kernels")
@pytest.mark.parametrize("name", OPS)
def test_without_kernels_the_twin_runs_with_the_options(monkeypatch, name):
    op, args, option_sets = getattr(ssd_ext, name), sample(name), [{}, *sample_options(name)]
    by_kernels = [outcome(op, name, args, **options) for options in option_sets]
    monkeypatch.setattr(dispatch, "has_kernels", lambda tensor: False)
    for options, expected in zip(option_sets, by_kernels, strict=True):
        with Recorder() as recorder:
            assert_agree(name, outcome(op, name, args, **options), expected)
        assert not recorder.calls
    with pytest.raises(ValueError, match="shape"):
        op(args[0][..., None], *args[1:])


@pytest.mark.filterwarnings("ignore:This build of ssd_ext has no kernels")
def test_without_kernels_the_twin_takes_lists(monkeypatch):
    args = (*sample("detect"), *workloads.random_targets(3, (0, 5), 20))
    expected = outcome(ssd_ext.multibox_loss, "multibox_loss", args), ssd_ext.match(*args[2:4])
    monkeypatch.setattr(dispatch, "has_kernels", lambda tensor: False)
    assert_agree("multibox_loss", outcome(ssd_ext.multibox_loss, "multibox_loss", args), expected[0])
    assert_same(ssd_ext.match(*args[2:4]), expected[1])


def tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "grad": lambda f, x: func.grad(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x,))[1],
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, x / 2])),
    "grad_of_vmap": lambda f, x: func.grad(lambda xs: func.vmap(f)(xs).sum())(torch.stack([x, x / 2])),
    "outer_grad": lambda f, x: func.grad(lambda x: func.grad(lambda y: y * f(x * 1))(x.new_ones(())))(x),
    "forward_mode": tangent,
}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE_ARGUMENTS, "box_iou"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func_and_forward_mode_equal_the_twin(name, transform):
    first, *rest = sample(name)

    def total(module):
        return lambda x: sum(result.sum() for result in tree_leaves(getattr(module, name)(x, *rest)))

    found = TRANSFORMS[transform](total(ssd_ext), first)
    assert found.any()
    assert_close(found, TRANSFORMS[transform](total(ssd_ext.reference), first))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_of_a_selection_equals_a_loop():
    priors, boxes = sample("match")
    both = torch.stack([boxes, boxes / 2])
    expected = torch.stack([ssd_ext.match(priors, one) for one in both])
    assert_same(func.vmap(lambda boxes: ssd_ext.match(priors, boxes))(both), expected)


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
