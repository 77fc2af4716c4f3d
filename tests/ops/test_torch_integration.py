"""The ops as torch's own machinery meets them."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import ssd_ext
from benchmarks import workloads
from tests.ops.calls import (
    DIFFERENTIABLE_ARGUMENTS,
    OPS,
    SYNC_FREE_OPS,
    Recorder,
    as_leaves,
    assert_agree,
    outcome,
    sample,
)
from tests.ops.cases import INF, assert_same, moved

every_op = pytest.mark.parametrize("name", OPS)


@pytest.mark.slow
@every_op
def test_opcheck(device, name):
    with Recorder() as recorder:
        outcome(getattr(ssd_ext, name), name, sample(name, device, columns=4))
    assert name in [op.overloadpacket.__name__ for op, _, _ in recorder.calls]
    for op, args, kwargs in recorder.calls:
        args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        torch.library.opcheck(op.overloadpacket.default, as_leaves(op.overloadpacket.__name__, args), kwargs)


@pytest.mark.slow
@every_op
def test_compiles_whole_and_once_for_all_sizes(device, name):
    torch.compiler.reset()
    op = getattr(ssd_ext, name)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    first = sample(name, device)
    assert_same(outcome(compiled, name, first), outcome(op, name, first))
    second = [  # one image, prior or box fewer, and another number of columns
        arg[tuple(slice(-1 if size in (3, 300, 333) else None) for size in arg.shape)].clone()
        if torch.is_tensor(arg)
        else arg
        for arg in sample(name, device, columns=11)
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(outcome(compiled, name, second), outcome(op, name, second))


@pytest.mark.slow
def test_inductor_compiles_a_training_step_and_inference(device):
    def step(logits, offsets, priors, boxes, labels):
        matches = ssd_ext.match(priors, boxes, threshold=0.6, ignore_threshold=0.4, force="ties")
        loss = ssd_ext.multibox_loss(logits.mT, offsets, priors, boxes, labels, matches=matches, ratio=2.5)
        return loss, ssd_ext.detect(logits.mT, offsets, priors, image_size=(1, 1), top_k=None)

    torch.compiler.reset()
    logits, *rest = sample("detect")
    args = moved((logits.mT.contiguous(), *rest, *workloads.random_targets(3, (0, 5), 20)), device)
    compiled = torch.compile(step, fullgraph=True)
    results = [outcome(lambda *args, f=f: f(*args)[0], "multibox_loss", args) for f in (compiled, step)]
    assert_agree("multibox_loss", *results)
    assert_same(compiled(*as_leaves("multibox_loss", args))[1], step(*args)[1])


@pytest.mark.slow
def test_the_profiler_names_every_op(device):
    calls = [(getattr(ssd_ext, name), sample(name, device)) for name in OPS]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for op, args in calls:
            op(*args)
    assert {f"ssd_ext::{name}" for name in OPS} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("name", SYNC_FREE_OPS)
def test_meta_tensors_give_shapes_and_types(name):
    real, meta = (getattr(ssd_ext, name)(*sample(name, device)) for device in ("cpu", "meta"))
    assert [(t.shape, t.dtype) for t in tree_leaves(meta)] == [(t.shape, t.dtype) for t in tree_leaves(real)]


@every_op
def test_inference_mode_and_parameters(device, name):
    op, args = getattr(ssd_ext, name), sample(name, device)
    expected = op(*args)
    assert_same(op(torch.nn.Parameter(args[0], requires_grad=False), *args[1:]), expected)
    with torch.inference_mode():
        assert_same(op(*sample(name, device)), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE_ARGUMENTS)
def test_backward_notices_an_input_changed_in_place(device, name):
    args = as_leaves(name, sample(name, device))
    result = tree_leaves(getattr(ssd_ext, name)(*args))[0]
    args[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_grad_scaler_skips_a_step_whose_logits_overflowed(device):
    logits, *rest = sample("multibox_loss", device)
    logits[0, 0, 1] = INF
    weight = torch.ones((), device=device, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(device.type, init_scale=4)
    scaler.scale(sum(ssd_ext.multibox_loss((logits + weight).half(), *rest))).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.item(), scaler.get_scale()) == (1, 2)


@pytest.mark.slow
@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_after_the_parent_used_its_threads(set_threads):
    calls = {name: sample(name, large=True) for name in OPS}

    def call(name):
        return getattr(ssd_ext, name)(*calls[name])

    set_threads(2)
    expected = [call(name) for name in OPS]
    loader = DataLoader(OPS, None, collate_fn=call, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert_same(list(loader), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE_ARGUMENTS)
def test_constants_made_in_inference_mode_can_be_trained_with(device, name):
    op, args = getattr(ssd_ext, name), sample(name, device)
    learned = DIFFERENTIABLE_ARGUMENTS[name]
    with torch.inference_mode():
        constants = [tensor.clone() for tensor in args[learned:]]
    assert_same(outcome(op, name, (*args[:learned], *constants)), outcome(op, name, args))
