"""The processes that train together under ``torchrun``. A run without it is a group of one."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ssd_detector.errors import UserError
from ssd_detector.hardware import choose_device

T = TypeVar("T")

_PATIENCE = timedelta(days=7)  # rank 0 may check a huge data set or download weights while the others wait


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in a run. Rank 0 alone reads and writes the run folder."""

    rank: int = 0
    size: int = 1
    objects: Any = None  # a group on the CPU for Python objects, whose waits outlast the default group's timeout

    def device(self, name: str | None) -> torch.device:
        """The named device. Of several GPUs, each process takes its own."""
        device = choose_device(name)
        if self.size > 1 and device.type == "cuda":
            device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
            torch.cuda.set_device(device)
        return device

    def sum(self, values: Tensor) -> Tensor:
        """Add a tensor over all processes, without waiting for the device."""
        if self.size > 1:
            values = values.clone()
            distributed.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.objects)
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these tensors with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)

    def on_rank_0(self, task: Callable[[], T]) -> T:
        """Have rank 0 do a task, and give everyone its result or its error."""
        if self.size == 1:
            return task()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [task()]
            except (UserError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, group=self.objects)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def default_workers(device: torch.device) -> int:
    """A GPU needs nearly every core to feed it; a CPU needs its cores for the network."""
    if sys.platform != "linux":  # workers cannot be forked safely, and others would run the caller's script again
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores - 1, 0), 16) if device.type == "cuda" else cores // 8


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the process group that ``torchrun`` describes in the environment, if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    ours = not distributed.is_initialized()
    if ours:  # with a backend for each device, since a resumed run's is not known yet
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    objects = distributed.new_group(timeout=_PATIENCE, backend="gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), objects)
    finally:
        distributed.destroy_process_group(None if ours else objects)
