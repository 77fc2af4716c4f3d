"""One timer and one memory gauge for every benchmark."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

SECONDS_PER_CONTENDER = 0.2
SECONDS_PER_ROUND = 5e-4  # quicker calls are repeated within a round, so that the clock's cost vanishes


def byte_count(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def waiting(run: Callable[[], Any], device: str) -> Callable[[], Any]:
    return run if device == "cpu" else lambda: (run(), torch.cuda.synchronize())[0]


def settle_heap() -> list[torch.Tensor]:
    """Give everyone the same page faults, whoever ran before, for as long as the result is held.

    glibc recycles blocks up to the largest yet freed, at most 32 MiB, and takes larger ones from the system unless
    an earlier library left a hole that fits. So free the largest, and fill the holes with memory that is never touched.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)
    return [torch.empty(2**25, dtype=torch.uint8) for _ in range(32)]


def time_calls(benchmark: Any, run: Callable[[], Any]) -> None:
    _ballast = settle_heap()
    time.sleep(0.03)  # the last library's idle threads stop spinning
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_CONTENDER / 5:
        run()
        calls += 1
    each = elapsed / calls
    iterations = max(1, int(SECONDS_PER_ROUND / each))
    least = 5 if each < 0.12 else 3 if each < 0.3 else 1
    benchmark.pedantic(run, iterations=iterations, rounds=max(least, int(SECONDS_PER_CONTENDER / each / iterations)))


def with_peak_bytes(run: Callable[[], Any], device: str) -> tuple[Any, int | None]:
    """Call once, and give the most memory that the call added, its result included. On a CPU, Linux alone tells."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return run(), torch.cuda.max_memory_allocated() - before

    def resident_peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that is free but still resident
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    except (AttributeError, OSError, TypeError):
        return run(), None
    before = resident_peak()
    result = run()
    return result, max(resident_peak() - before, byte_count(result))  # the result may lie in recycled memory


def cold_device_seconds(runs: list[Callable[[], Any]]) -> float:
    """Mean GPU time of calls that each have their own copy of the input, none of it in L2."""
    torch.zeros(2**28, dtype=torch.uint8, device="cuda").sum()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for run in runs:
            run()
        torch.cuda.synchronize()
    on_device = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_device) / 1e6 / len(runs)


def memory_floor(read: int, written: int, device: str) -> Callable[[], Any]:
    """A job that only reads and writes so many bytes, in buffers that already exist."""
    source, sink = torch.ones(read // 4, device=device), torch.ones(written // 4, device=device)
    return lambda: (source.sum(), sink.zero_())
