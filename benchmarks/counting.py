"""What the PTX runner counts while the ops run on it."""

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    """Instructions are PTX's, counted once for a warp."""

    kernel: str
    blocks: int
    threads: int
    instructions: int
    block_instructions: int  # of the busiest block
    chain: int  # the busiest warp's instructions from one barrier to the next, summed over the worst block
    barriers: int  # of the block that has most
    sectors: int  # the 32-byte pieces of global memory that each instruction touched, summed
    lines: dict[str, int]  # instructions by source line, as in "nms.cu:48 > sort.h:23" for an inlined one


@dataclass(frozen=True)
class Counts:
    launches: list[Launch]
    waits: int


def count(run: Callable[[], Any], library: str | None = None) -> Counts:
    """Call ``run``, and count what it puts on the runner in ``library``, by default the ops' own."""
    import _ssd_ext

    runner = ctypes.CDLL(library or _ssd_ext.__file__)
    runner.ptx_stop_counting.restype = ctypes.c_char_p
    runner.ptx_start_counting()
    try:
        run()
    finally:
        events = [json.loads(line) for line in runner.ptx_stop_counting().splitlines()]
    launches = [Launch(**event) for event in events if isinstance(event, dict)]
    return Counts(launches, events.count("wait"))
