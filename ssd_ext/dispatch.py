"""Chooses how a call reaches its kernel: directly, through torch's dispatcher, or not at all (the twin runs)."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_dynamo_compiling

try:
    import _ssd_ext as kernels
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ssd_ext's kernels are not built: run `pip install .` in its checkout") from error

__all__ = ["define", "define_gradient", "is_direct", "kernels", "lacks_kernels"]

_library = torch.library.Library("ssd_ext", "DEF")
# ROCm builds of torch also call their devices "cuda".
_HAS_CUDA_KERNELS = kernels.cuda is not None and torch.version.hip is None
_warned_device_types: set[str] = set()


def define(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Callable[..., Any]:
    """Register ``ssd_ext::NAME``. ``allocate`` checks the arguments and makes the outputs, so it is the fake kernel."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # After a graph break the compiler would otherwise try to trace into the kernel.
    _library.impl(name, torch._disable_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"ssd_ext::{name}", allocate, lib=_library)
    return getattr(torch.ops.ssd_ext, name).default


def define_gradient(
    name: str, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Make an op differentiable, once: differentiating ``ssd_ext::NAME_backward`` raises rather than gives zeros.

    Returns:
        ``run`` with that gradient, for calls that skip the dispatcher.
    """

    def refuse(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(f"ssd_ext.{name} has no second derivative; ssd_ext.reference.{name} has")

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    torch.library.register_autograd(f"ssd_ext::{name}", backward, setup_context=save, lib=_library)
    torch.library.register_autograd(f"ssd_ext::{name}_backward", refuse, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"ssd_ext_{name}", (torch.autograd.Function,), methods)
    return function.apply


def is_direct(*tensors: Tensor) -> bool:
    """Tell whether the dispatcher, which costs more than a small kernel, can be skipped because nothing is watching."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _profiler_enabled()
        or _is_tracing()
        or _are_functorch_transforms_active()
    ):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or not tensor.is_cpu:
            return _HAS_CUDA_KERNELS and all(
                type(other) is Tensor and other.is_cuda and other.device == tensors[0].device for other in tensors
            )
    return True


def lacks_kernels(**tensors: Tensor | None) -> bool:
    """Check that the tensors share a device, and tell whether the twin has to run there."""
    first_name, first = next(iter(tensors.items()))
    assert first is not None
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    device_type = first.device.type
    if device_type in ("cpu", "meta") or (device_type == "cuda" and _HAS_CUDA_KERNELS):
        return False
    if not is_dynamo_compiling() and device_type not in _warned_device_types:
        _warned_device_types.add(device_type)
        remedy = (
            "Install the CUDA toolkit, then reinstall with `SSD_EXT_CUDA=ON pip install --no-cache-dir .`"
            if device_type == "cuda" and torch.version.hip is None
            else "Moving the tensors to the CPU may be faster"
        )
        warnings.warn(
            f"This build of ssd_ext has no kernels for {device_type}, so slower PyTorch code runs. {remedy}.",
            stacklevel=3,
        )
    return True
