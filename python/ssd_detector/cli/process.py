"""What only a program may decide for its process: how threads wait, and how memory is kept and given up."""

import ctypes
import gc
import os
import platform
import re
import warnings
from dataclasses import asdict
from typing import Any

from ssd_detector.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

# An idle OpenMP thread spins for milliseconds by default, and on a busy machine takes that time from the thread that
# it waits for. A short spin still bridges the gap between two layers. The second name is for LLVM's and Intel's OpenMP.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}

# torch and onnxruntime have no one exception type for these.
_NO_DEVICE_MEMORY = re.compile(r"(CUDA|HIP|MPS|XPU).*out of memory|STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation")
_NO_HOST_MEMORY = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|not enough memory|out of (shared )?memory|bad.alloc"
    r"|DataLoader worker .* killed by signal: Killed",
    re.IGNORECASE,
)
_MEMORY_OPTIONS = ("batch_size", "input_size", "tile")


def tune_process() -> None:
    """Call this before torch is imported, which is when OpenMP reads its settings."""
    if not any(name in os.environ for name in ("OMP_WAIT_POLICY", "KMP_LIBRARY", *_SHORT_SPIN)):
        os.environ.update(_SHORT_SPIN)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to its maker
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's limit, where we have our own
    # Importing torch and reading annotations make millions of objects that live on, and each collection visits them.
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations. Faulting their pages in again takes a third of a CPU training step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def out_of_memory(error: Exception, options: Any) -> str | None:
    """If ``error`` is a failed allocation, say so, and name those of the command's ``options`` that would help."""
    if isinstance(error, UserError):
        return None
    on_device = _NO_DEVICE_MEMORY.search(str(error))
    if not (on_device or isinstance(error, MemoryError) or _NO_HOST_MEMORY.search(str(error))):
        return None
    values = asdict(options)
    names = {*values, *(name for group in values.values() if isinstance(group, dict) for name in group)}
    flags = [f"--{name.replace('_', '-')}" for name in _MEMORY_OPTIONS if name in names]
    remedies = [f"try a smaller {' or '.join(flags)}"] if flags else []
    if "workers" in names and not on_device:
        remedies.append("use fewer --workers")
    remedies.append("use --device cpu" if on_device else "close other programs")
    return f"out of {'GPU ' if on_device else ''}memory; {', or '.join(remedies)}"
