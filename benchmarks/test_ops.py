"""Every cell, for every contender. Ids are ``DEVICE-OP-CELL-CONTENDER``: select with ``-k "cpu-nms- and ours"``."""

import importlib
from functools import lru_cache

import pytest
import torch
from torch.utils._pytree import tree_map_only

import ssd_ext
from benchmarks import measuring
from benchmarks.cells import all_cells
from benchmarks.conftest import DEVICES
from ssd_ext import reference
from ssd_ext.samples import all_samples


def cases():
    for device in DEVICES:
        for cell in (cell for cell in all_cells() if device == "cpu" or cell.threads is None):
            peers = [name for name, peer in cell.op.peers.items() if device in peer.devices]
            marks = [getattr(pytest.mark, mark) for mark in ("hard", "headline") if getattr(cell, mark)]
            for name in ["ours", "floor", "twin", *peers]:
                yield pytest.param(device, cell, name, id=f"{device}-{cell.op.name}-{cell.name}-{name}", marks=marks)


def copied(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tree)


@lru_cache(maxsize=1)
def arguments(cell, data, device):
    return copied(tuple(cell.make(data) if cell.recorded else cell.make()), device)


def load_peer(name, op, args):
    module_name, function = op.peers[name].function.split(".")
    try:
        module = importlib.import_module(f"benchmarks.peers.{module_name}")
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    return getattr(module, function)(*args, **op.options)


def check_peer(op, args, result):
    if op.check_peer:
        op.check_peer(args, result)
    else:
        op.agree(result, op.bound(ssd_ext, args).run())


@pytest.mark.parametrize(("device", "cell", "name"), list(cases()))
def test_op(benchmark, request, set_threads, device, cell, name):
    if name in cell.too_slow and (device == "cpu" or name == "twin"):
        pytest.skip("quadratic: it would take many seconds")
    op = cell.op
    args = arguments(cell, request.getfixturevalue("shared_data") if cell.recorded else None, device)
    set_threads(cell.threads or torch.get_num_threads())
    benchmark.group = f"{device}-{op.name}-{cell.name}"
    info = benchmark.extra_info
    info.update(device=device, op=op.name, title=cell.title, contender=name, goal=cell.goal)
    info.update(hard=cell.hard, headline=cell.headline, too_slow=cell.too_slow if device == "cpu" else ())

    if name == "floor":
        read = measuring.byte_count(args if op.must_read is None else args[op.must_read])
        written = measuring.byte_count(op.bound(ssd_ext, args).run())
        run = measuring.memory_floor(read, written, device)
    elif name == "ours":
        run = op.bound(ssd_ext, args).run
        result, info["peak_bytes"] = measuring.with_peak_bytes(run, device)
        (op.check or op.check_against_twin)(args, result)
    elif name == "twin":
        run = op.bound(reference, args).run
        op.agree(op.bound(ssd_ext, args).run(), run())
    else:
        run, convert = load_peer(name, op, args)
        check_peer(op, args, convert(run()))
    measuring.time_calls(benchmark, measuring.waiting(run, device))
    if device == "cuda" and not benchmark.disabled:
        is_slow = benchmark.stats["median"] > 2e-3  # as a loop in Python is, with thousands of launches to profile
        info["device_seconds"] = measuring.cold_device_seconds(run, calls=1 if is_slow else 8)
        if all_samples()[op.name].fixed_shape and not measuring.waits_for_the_device(run):
            info["graph_seconds"] = measuring.graph_seconds(run)
