"""Every cell, for every contender. Ids are ``DEVICE-OP-CELL-CONTENDER``: select with ``-k "cpu-nms- and ours"``."""

import importlib
from functools import lru_cache, partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import ssd_ext
from benchmarks import checks, measuring
from benchmarks.cells import CELLS
from benchmarks.conftest import DEVICES
from benchmarks.peers import PEERS, Contender, as_lists, with_backward
from ssd_ext import reference

OPTIONS = {"detect": {"image_size": (1, 1)}}
# The one argument that an op cannot avoid reading in full. The other ops read all of theirs.
MUST_READ = {"detect": 0, "multibox_loss": 0, "multiclass_nms": 1}
LARGEST_TWIN_NMS = 10_000


def cases():
    for device in DEVICES:
        for cell in (cell for cell in CELLS if device == "cpu" or cell.threads is None):
            peers = [name for name, peer in PEERS.items() if cell.op in peer.ops.split() and device in peer.devices]
            marks = [getattr(pytest.mark, mark) for mark in ("hard", "headline") if getattr(cell, mark)]
            for name in ["ours", "floor", "twin", *peers]:
                yield pytest.param(device, cell, name, id=f"{device}-{cell.op}-{cell.name}-{name}", marks=marks)


def copied(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tree)


@lru_cache(maxsize=1)
def arguments(cell, data, device):
    return copied(tuple(cell.make(data) if cell.recorded else cell.make()), device)


def bound(module, op, args, **options):
    function = partial(getattr(module, op), **OPTIONS.get(op, {}), **options)
    return with_backward(function, *args) if op == "multibox_loss" else Contender(partial(function, *args))


def load_peer(name, op, args):
    peer = PEERS[name]
    try:
        module = importlib.import_module(f"benchmarks.peers.{peer.module}")
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    return getattr(module, op + peer.suffix)(*args, **OPTIONS.get(op, {}))


def assert_agree(op, actual, expected):
    if op == "multibox_loss":
        checks.assert_losses_close(actual, expected)
    elif op == "detect":
        checks.assert_detections_close(actual, expected)
    else:
        assert_close(
            actual, expected, **({"rtol": 1e-5, "atol": 1e-4} if op in ("encode", "decode") else {"rtol": 0, "atol": 0})
        )


def check_against_twin(op, args, result):
    if op in ("nms", "batched_nms") and len(args[0]) > LARGEST_TWIN_NMS:
        boxes, scores, *idxs, threshold = copied(args, "cpu")
        checks.assert_greedy(result.cpu(), boxes, scores, idxs[0] if idxs else None, threshold)
    else:
        assert_agree(op, copied(result, "cpu"), copied(bound(reference, op, args).run(), "cpu"))


def check_peer(op, args, result):
    """Peers break ties and round in their own ways, so a few borderline choices may differ."""
    options = {"force": "argmax"} if op == "match" else {}
    if op == "multibox_loss":
        options = {"matches": ssd_ext.match(args[2], args[3], force="argmax")}
    expected = bound(ssd_ext, op, args, **options).run()
    if op == "match":  # a small box lies inside many priors, which tie as its best
        assert (result != expected).sum() <= 2 * sum(map(len, as_lists(args[1])[0]))
        assert (result >= 0).sum().item() == pytest.approx((expected >= 0).sum().item(), rel=0.03)
    elif op in ("nms", "batched_nms"):
        assert len(set(result.tolist()) ^ set(expected.tolist())) <= 0.002 * len(expected)
    elif op in ("detect", "multiclass_nms"):
        checks.assert_lists_close(result, expected.to_list(), spare=0.01)
    elif op == "mine_hard_negatives":
        assert (result != expected).sum() <= 0.002 * expected.sum()
    elif op == "box_iou":
        assert_close(result, expected)
    else:
        assert_agree(op, result, expected)


@pytest.mark.parametrize(("device", "cell", "name"), list(cases()))
def test_op(benchmark, request, set_threads, device, cell, name):
    if name in cell.too_slow and (device == "cpu" or name == "twin"):
        pytest.skip("quadratic: it would take many seconds")
    args = arguments(cell, request.getfixturevalue("shared_data") if cell.recorded else None, device)
    set_threads(cell.threads or torch.get_num_threads())
    benchmark.group = f"{device}-{cell.op}-{cell.name}"
    info = benchmark.extra_info
    info.update(device=device, op=cell.op, title=cell.title, contender=name, goal=cell.goal)
    info.update(hard=cell.hard, headline=cell.headline, too_slow=cell.too_slow if device == "cpu" else ())

    if name == "floor":
        read = measuring.byte_count(args[MUST_READ[cell.op]] if cell.op in MUST_READ else args)
        written = measuring.byte_count(bound(ssd_ext, cell.op, args).run())
        run = measuring.memory_floor(read, written, device)
        if device == "cuda":
            floors = [measuring.memory_floor(read, written, device) for _ in range(8)]
            info["device_seconds"] = measuring.cold_device_seconds(floors)
    elif name == "ours":
        run = bound(ssd_ext, cell.op, args).run
        result, info["peak_bytes"] = measuring.with_peak_bytes(run, device)
        check_against_twin(cell.op, args, result)
        if device == "cuda":
            rotation = [bound(ssd_ext, cell.op, copied(args, device)).run for _ in range(8)]
            info["device_seconds"] = measuring.cold_device_seconds(rotation)
    elif name == "twin":
        run = bound(reference, cell.op, args).run
        assert_agree(cell.op, copied(run(), "cpu"), copied(bound(ssd_ext, cell.op, args).run(), "cpu"))
    else:
        run, convert = load_peer(name, cell.op, args)
        check_peer(cell.op, args, convert(run()))
    measuring.time_calls(benchmark, measuring.waiting(run, device))
