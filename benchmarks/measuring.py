"""One timer and one memory gauge for every benchmark."""

import ctypes
import re
import statistics
import time
import timeit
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


def cold_device_seconds(run: Callable[[], Any], calls: int) -> float:
    """Mean time that the GPU spends on a call when none of its input is in L2."""
    ballast, aside = torch.zeros(2**26, device="cuda"), torch.cuda.Stream()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            torch.cuda.synchronize()
            with torch.cuda.stream(aside):
                ballast.sum()
            torch.cuda.synchronize()
            run()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    ballast_stream = min(events, key=lambda event: event.time_range.start).device_resource_id
    own = [event for event in events if event.device_resource_id != ballast_stream]
    return sum(event.time_range.elapsed_us() for event in own) / 1e6 / calls


def waits_for_the_device(run: Callable[[], Any]) -> bool:
    """Tell whether torch sees the call wait. It does not see an extension's own waits."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def graph_seconds(run: Callable[[], Any]) -> float:
    """Median wall time of replaying the call as a CUDA graph, and waiting for it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return statistics.median(timeit.repeat(waiting(graph.replay, "cuda"), number=1, repeat=50))


def memory_floor(read: int, written: int, device: str) -> Callable[[], Any]:
    """A job that only reads and writes so many bytes, in buffers that already exist."""
    source, sink = torch.ones(read // 4, device=device), torch.ones(written // 4, device=device)
    return lambda: (source.sum(), sink.zero_())
