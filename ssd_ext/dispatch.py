"""The definition of an op, which owns the routing of its calls.

Every call reaches its kernel through torch's dispatcher, as ``torch.ops.ssd_ext.NAME``. The twin runs in its place on a
device without kernels, and where ``torch.func`` or forward-mode autograd would need a derivative that no kernel has.
"""

import re
import warnings
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.func import debug_unwrap

try:
    import _ssd_ext as kernels
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ssd_ext's kernels are not built: run `pip install .` in its checkout") from error

__all__ = ["Arguments", "Backward", "define", "has_kernels", "kernels"]

Arguments = Any  # a named tuple, whose fields are the arguments of an op's schema
_Step = Callable[[Arguments], Any]

_library = torch.library.Library("ssd_ext", "DEF")
# ROCm builds of torch also call their devices "cuda".
_HAS_CUDA_KERNELS = kernels.cuda is not None and torch.version.hip is None
_warned_device_types: set[str] = set()


class Backward(NamedTuple):
    """An op's first derivative, which becomes the op ``NAME_backward``.

    Its arguments are those of the op, ``upstream_X`` for each output X that has a gradient, and the ``saved`` outputs.
    It gives one gradient for each differentiable argument.
    """

    allocate: _Step
    run: _Step
    saved: tuple[str, ...] = ()  # the op's last outputs, which only this pass reads and no caller sees


def define(
    schema: str,
    *,
    check: Callable[[Arguments], None],
    allocate: _Step,
    run: _Step,
    twin: Callable[..., Any],
    differentiable: tuple[str, ...] = (),
    backward: Backward | None = None,
) -> Callable[..., Any]:
    """Register ``ssd_ext::NAME``, and give the function that calls it with the schema's arguments in order.

    Args:
        schema: in torch's notation, without defaults. The first argument is a tensor, and the outputs have names.
        check: raises if an argument is invalid. It comes before each of the next three.
        allocate: makes the outputs and leaves them empty, so it is also the fake kernel.
        run: gives the outputs, usually by handing those of ``allocate`` to ``kernels.NAME``.
        twin: takes the arguments as keywords.
        differentiable: the arguments in which the result is smooth. All others are constants.
        backward: without it, asking for the gradient of a differentiable argument raises.
    """
    name, declarations, outputs = _parse(schema)
    fields = _tuple_type(name, declarations)
    op = _register(schema, fields, allocate, run, check)
    places = [fields._fields.index(argument) for argument in differentiable]
    if backward is None:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        without_gradient = op
    else:
        # The gradient that torch.library registers costs a second trip through the dispatcher. So graphs
        # hold the op that has it, and eager calls apply the same formula around an overload that has none.
        without_gradient = _register(schema.replace("(", ".no_grad(", 1), fields, allocate, run, check)
        _library.impl(f"{name}.no_grad", torch.library.fallthrough_kernel, "Autograd")
        with_gradient = _define_gradient(name, declarations, outputs, places, backward, without_gradient)
    visible = len(outputs) - len(backward.saved) if backward and backward.saved else None

    def run_twin(values: tuple[Any, ...]) -> Any:
        args = fields(*values)
        check(args)
        _check_one_device(args)
        return twin(**dict(zip(fields._fields, values, strict=True)))

    def route(values: tuple[Any, ...]) -> Any:
        if not has_kernels(values[0]):
            _warn_once(values[0].device.type)
            return run_twin(values)
        if not places:
            return op(*values)
        if unpack_dual(values[0]).primal is not values[0]:  # forward-mode autograd is on
            return run_twin(values)
        compiling, needs_gradient = is_compiling(), False
        for place in places:
            tensor = values[place]
            if not compiling and debug_unwrap(tensor) is not tensor:  # under torch.func
                return run_twin(values)
            if tensor.requires_grad and torch.is_grad_enabled():
                if backward is None:
                    raise RuntimeError(
                        f"{name} has no gradient, but {fields._fields[place]} requires one: detach it, or use"
                        f" ssd_ext.reference.{name}"
                    )
                needs_gradient = True
        if needs_gradient and not compiling:
            return with_gradient(values, *[values[place] for place in places])
        result = (op if compiling else without_gradient)(*values)
        return result if visible is None else _unwrapped(result[:visible])

    def call(*values: Any) -> Any:
        try:
            return route(values)
        except (RuntimeError, AttributeError, TypeError):
            # An argument of the wrong type fails before the checks run. They say better what is wrong.
            try:
                check(fields(*values))
            except (TypeError, ValueError) as error:
                raise error from None
            raise

    return call


def has_kernels(tensor: Tensor) -> bool:
    """Tell whether this build has kernels for the tensor's device."""
    return tensor.is_cpu or (_HAS_CUDA_KERNELS and tensor.is_cuda) or tensor.is_meta


def _parse(schema: str) -> tuple[str, list[str], list[str]]:
    """Give an op's name, its arguments as ``TYPE NAME``, and its outputs' names."""
    name, arguments, outputs = re.split(r"\) -> |\(", schema, maxsplit=2)
    return name, arguments.split(", "), re.findall(r"Tensor (\w+)", outputs)


def _tuple_type(name: str, declarations: list[str]) -> Any:
    return namedtuple(name, [declaration.split()[1] for declaration in declarations])


def _unwrapped(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


def _register(schema: str, fields: Any, allocate: _Step, run: _Step, check: _Step = lambda args: None) -> Any:
    def kernel(*values: Any) -> Any:
        if is_dynamo_compiling():
            # After a graph break the compiler tries to trace this function. Disabling it beforehand would import
            # the compiler, which takes a second, into programs that never use it.
            return torch.compiler.disable(kernel)(*values)
        args = tuple.__new__(fields, values)
        check(args)
        return run(args)

    def fake_kernel(*values: Any) -> Any:
        args = fields(*values)
        check(args)
        _check_one_device(args)
        return allocate(args)

    full_name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(full_name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ssd_ext::{full_name}", fake_kernel, lib=_library)
    name, _, overload = full_name.partition(".")
    return getattr(getattr(torch.ops.ssd_ext, name), overload or "default")


def _define_gradient(
    name: str, declarations: list[str], outputs: list[str], places: list[int], backward: Backward, forward_op: Any
) -> Callable[..., Any]:
    """Register ``NAME_backward`` as the gradient of ``NAME``, and give ``forward_op`` with that gradient."""
    visible = len(outputs) - len(backward.saved)
    assert tuple(outputs[visible:]) == backward.saved
    arguments = [*declarations, *(f"Tensor {output}" for output in backward.saved)]
    tensor_places = [place for place, argument in enumerate(arguments) if argument.startswith("Tensor")]
    arguments += [f"Tensor upstream_{output}" for output in outputs[:visible]]
    schema = f"{name}_backward({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(places))})"
    backward_op = _register(schema, _tuple_type(name, arguments), backward.allocate, backward.run)
    _library.impl(f"{name}_backward", torch.library.fallthrough_kernel, "Autograd")

    def save(ctx: Any, values: tuple[Any, ...]) -> None:
        # Autograd refuses to save a tensor that was made in inference mode, as cached priors often are.
        tensors = [values[place] for place in tensor_places]
        ctx.save_for_backward(*[t.clone() if t is not None and t.is_inference() else t for t in tensors])
        ctx.options = options = list(values)
        for place in tensor_places:
            options[place] = None

    def gradients(ctx: Any, upstream: tuple[Tensor, ...]) -> Sequence[Tensor]:
        values = [*ctx.options, *upstream]
        for place, tensor in zip(tensor_places, ctx.saved_tensors, strict=True):
            values[place] = tensor
        found = _LastDerivative.apply(name, backward_op, *values) if torch.is_grad_enabled() else backward_op(*values)
        return found if len(places) > 1 else [found]

    def save_in_graph(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = output[visible:] if backward.saved else ()
        ctx.mark_non_differentiable(*saved)
        save(ctx, (*inputs, *saved))

    def backward_in_graph(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        by_place = dict(zip(places, gradients(ctx, upstream[:visible]), strict=True))
        return tuple(by_place.get(place) for place in range(len(declarations)))

    # Autograd spends time on every argument, so it gets all of them as one, and then the differentiable ones again.
    def eager_forward(ctx: Any, values: tuple[Any, ...], *differentiable: Tensor) -> Any:
        output = forward_op(*values)
        if not backward.saved:
            save(ctx, values)
            return output
        save(ctx, values + output[visible:])
        return _unwrapped(output[:visible])

    def eager_backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx, upstream)

    torch.library.register_autograd(f"ssd_ext::{name}", backward_in_graph, setup_context=save_in_graph, lib=_library)
    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
    function: Any = type(f"ssd_ext_{name}", (torch.autograd.Function,), methods)
    return function.apply


class _LastDerivative(torch.autograd.Function):
    """Runs a backward op so that differentiating its result raises, rather than gives zeros."""

    @staticmethod
    def forward(ctx: Any, name: str, op: Any, *values: Any) -> Any:
        ctx.op_name = name
        return op(*values)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(f"ssd_ext.{ctx.op_name} has no second derivative; ssd_ext.reference.{ctx.op_name} has")


def _check_one_device(args: Arguments) -> None:
    for name, value in zip(args._fields, args, strict=True):
        if isinstance(value, Tensor) and value.device != args[0].device:
            raise ValueError(f"{name} is on {value.device}, but {args._fields[0]} is on {args[0].device}")


def _warn_once(device_type: str) -> None:
    if is_dynamo_compiling() or device_type in _warned_device_types:
        return
    _warned_device_types.add(device_type)
    remedy = (
        "Install the CUDA toolkit, then reinstall with `SSD_EXT_CUDA=ON pip install --no-cache-dir .`"
        if device_type == "cuda" and torch.version.hip is None
        else "Moving the tensors to the CPU may be faster"
    )
    warnings.warn(
        f"This build of ssd_ext has no kernels for {device_type}, so slower PyTorch code runs. {remedy}.", stacklevel=5
    )
