"""The processes that train together under ``torchrun``. A run without it is a team of one."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ssd_detector.errors import UserError
from ssd_detector.hardware import choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """This process's place. Rank 0 leads: it alone reads and writes the run folder."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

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
            distributed.all_gather_object(values, value)
        return values

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)

    def from_leader(self, task: Callable[[], T]) -> T:
        """Have the leader do a task, and give everyone its result or its error."""
        if self.size == 1:
            return task()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [task()]
            except (UserError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def default_workers(self) -> int:
        """A GPU needs nearly every core to feed it; a CPU needs its cores for the network."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.device.type == "cuda":
            return min(max(cores - 1, 0), 16)
        # Workers that are not forked run the caller's script again, which a small gain is not worth.
        return cores // 8 if multiprocessing.get_all_start_methods()[0] == "fork" else 0


@contextmanager
def join_team(device_name: str) -> Iterator[Team]:
    """Join the process group that ``torchrun`` describes in the environment, if there is one."""
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
