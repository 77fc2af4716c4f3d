"""Choose the device and the precision."""

from typing import Literal

import torch

from ssd_detector.errors import UserError

Precision = Literal["auto", "float32", "bfloat16", "float16"]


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
