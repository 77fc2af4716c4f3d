"""What only a GPU can show: streams, graphs, waits and races."""

import subprocess
import sys

import pytest
import torch

import ssd_ext
from benchmarks import workloads
from tests.ops.calls import OPS, SYNC_FREE_OPS, assert_agree, each_tensor, outcome, sample, sample_options
from tests.ops.cases import assert_same, moved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
every_op = pytest.mark.parametrize("name", OPS)
sync_free_ops = pytest.mark.parametrize("name", SYNC_FREE_OPS)


def run(name, args, **options):
    return outcome(getattr(ssd_ext, name), name, args, **options)


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(source)


@every_op
def test_equals_the_cpu(name):
    assert_agree(name, run(name, sample(name, "cuda", large=True)), run(name, sample(name, large=True)))
    for on_gpu, on_cpu in zip(sample_options(name, "cuda"), sample_options(name), strict=True):
        assert_agree(name, run(name, sample(name, "cuda"), **on_gpu), run(name, sample(name), **on_cpu))


@every_op
def test_runs_on_the_current_stream(name):
    args, late_args = sample(name, "cuda"), sample(name, "cuda", seed=1)
    expected = run(name, late_args)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would run meanwhile, on the old input
        overwrite(args, late_args)
        actual = run(name, args)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@every_op
def test_two_streams_share_no_scratch(name):
    inputs = [sample(name, "cuda", large=True, seed=seed) for seed in (0, 1)]
    expected, streams, actual = [run(name, args) for args in inputs], [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for args, stream in [*zip(inputs, streams, strict=True)] * 10:
        with torch.cuda.stream(stream):
            actual.append(run(name, args))
    torch.cuda.synchronize()
    assert_same(actual, expected * 10)


@sync_free_ops
def test_a_graph_replays_with_new_inputs(name):
    args, graph = sample(name, "cuda", large=True), torch.cuda.CUDAGraph()
    run(name, args)
    with torch.cuda.graph(graph):
        result = run(name, args)
    for seed in (1, 2, 0):
        fresh = sample(name, "cuda", large=True, seed=seed)
        overwrite(args, fresh)
        graph.replay()
        assert_same(result, run(name, fresh))


def capture_first_calls():
    for name in SYNC_FREE_OPS:
        args, graph = sample(name, "cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run(name, args)
        graph.replay()
        assert_same(result, run(name, args))


def test_the_first_call_may_be_captured():
    """A process's first call starts our copy of the CUDA runtime, and a kernel's first launch loads it."""
    script = "from tests.ops.test_on_a_gpu import capture_first_calls; capture_first_calls()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@sync_free_ops
def test_compiles_to_a_graph(name):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    op = getattr(ssd_ext, name)
    compiled = torch.compile(lambda *args: op(*args), mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # warm-up, recording and two replays
        torch.compiler.cudagraph_mark_step_begin()
        args = sample(name, "cuda", seed=seed)
        assert_same(each_tensor(torch.clone, outcome(compiled, name, args)), run(name, args))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_nothing_waits_for_the_device():
    calls = [(name, sample(name, "cuda")) for name in SYNC_FREE_OPS]
    head, (boxes, labels) = sample("detect", "cuda"), moved(workloads.random_targets(3, (0, 5), 20), "cuda")
    calls += [("match", (head[2], boxes)), ("multibox_loss", (*head, boxes, labels))]
    sizes = torch.ones(3, 2, dtype=torch.int64, device="cuda")

    def run_all():
        return [run(*call) for call in calls], [ssd_ext.detect(*head, image_size=size) for size in (sizes, (1, 1))]

    expected = run_all()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)


@every_op
def test_a_hundred_repeats_give_the_same_bits(name):
    args = sample(name, "cuda", large=True)
    expected = run(name, args)
    for _ in range(100):
        assert_same(run(name, args), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@every_op
def test_runs_on_the_tensors_device_and_not_the_current_one(name):
    assert_same(run(name, sample(name, "cuda:1")), run(name, sample(name, "cuda:0")))
    assert torch.cuda.current_device() == 0
