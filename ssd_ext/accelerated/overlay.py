"""Replace methods on one module by giving it a subclass of its own class.

Bound methods stored on the instance would be simpler, but they tie the module into a reference cycle, and shallow
copies such as DataParallel's replicas would keep calling the original.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn

from ssd_ext.accelerated.settings import match_options, variances


class Overlay:
    """Base of the classes whose methods stand in for those of the torchvision class ``stock_class``."""

    stock_class: ClassVar[type]
    yielding_methods: ClassVar[tuple[str, ...]] = ()  # these call a module's own version, if it has one

    def __init_subclass__(cls) -> None:
        if "stock_class" in vars(cls):
            for name in cls._replaced_methods():
                setattr(cls, name, _unless_tracing(cls, name))

    @classmethod
    def _replaced_methods(cls) -> list[str]:
        return [name for name in vars(cls.stock_class) if name in vars(cls) and not name.startswith("__")]

    @classmethod
    def check_methods(cls, module: nn.Module) -> None:
        """Refuse a module whose own code would be hidden by ours."""
        owner = type(module).__name__
        if not isinstance(module, cls.stock_class):
            raise TypeError(f"accelerate needs torchvision's {cls.stock_class.__name__} here, got {owner}")
        for name in cls._replaced_methods():
            if name not in cls.yielding_methods and not is_stock(module, cls.stock_class, name):
                raise TypeError(
                    f"accelerate would replace {owner}.{name}, which is overridden. "
                    "Call the ssd_ext ops from your own method instead."
                )

    @classmethod
    def check_settings(cls, module: Any) -> None:
        """Refuse a module whose matcher or box coder the ops cannot reproduce."""
        match_options(module.proposal_matcher)
        variances(module.box_coder)

    @classmethod
    def install(cls, module: nn.Module) -> None:
        module.__class__ = _combine(cls, type(module))  # type: ignore[arg-type]  # classes are hashable

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds classes by name, and the combined class has none of its own.
        return _new_module, type(self).__bases__, super().__reduce_ex__(2)[2]

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("An accelerated model cannot be compiled by TorchScript. Script a model that is not.")


def is_stock(module: Any, stock_class: type, name: str) -> bool:
    """Tell whether a module's method is torchvision's own: neither overridden nor patched in torchvision."""
    method = getattr(getattr(module, name, None), "__func__", None)
    return method is vars(stock_class)[name] and getattr(method, "__module__", None) == stock_class.__module__


def _unless_tracing(overlay: Any, name: str) -> Callable[..., Any]:
    """Leave ``torch.jit.trace``, and the ONNX exporter built on it, to torchvision's code, which is written for it."""
    method = vars(overlay)[name]

    @wraps(method)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():
            return getattr(super(overlay, self), name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    return choose


@cache
def _combine(overlay: type, original: type) -> Any:
    return type(original.__name__, (overlay, original), {})


def _new_module(overlay: type, original: type) -> nn.Module:
    """Users' pickles name this function and the overlay classes, so they must stay where they are."""
    return object.__new__(_combine(overlay, original))
