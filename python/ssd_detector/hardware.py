"""Choose the device, the precision and the allocator's behaviour."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from ssd_detector.errors import UserError

Precision = Literal["auto", "float32", "bfloat16", "float16"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_reusing = threading.Lock()  # held by the outermost `reusing_memory`


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Give the named device if it works here; for ``None`` or ``"auto"``, CUDA if present, else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use device {str(name)!r}: {str(error).splitlines()[0].split('. ')[0]}") from error


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """For ``"auto"``, the narrowest type that the device has instructions for: emulation is slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision, or none for float32. Casts are not cached, since a CUDA graph cannot hold cached ones."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed activations. Faulting their pages in again takes a third of a CPU training step."""
    if platform.libc_ver()[0] != "glibc" or not _reusing.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
    try:
        yield
    finally:  # where glibc's own adaptation ends up, which cannot be switched on again
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        _reusing.release()
