"""Replace methods on one module by giving it a subclass of its own class.

Bound methods stored on the instance would be simpler, but they tie the module into a reference cycle, and shallow
copies such as DataParallel's replicas would keep calling the original.
"""

from functools import cache
from typing import Any, ClassVar, NoReturn

from torch import nn

from ssd_ext.accelerated.settings import match_options, variances


class Overlay:
    """Base of the classes whose methods stand in for those of the torchvision class ``stock_class``."""

    stock_class: ClassVar[type]

    @classmethod
    def check_methods(cls, module: nn.Module) -> None:
        """Refuse a module whose own code would be hidden by ours."""
        owner = type(module).__name__
        if not isinstance(module, cls.stock_class):
            raise TypeError(f"accelerate needs torchvision's {cls.stock_class.__name__} here, got {owner}")
        for name, stock_method in vars(cls.stock_class).items():
            if name.startswith("__") or name not in vars(cls):
                continue
            overridden = getattr(getattr(module, name), "__func__", None) is not stock_method
            patched_globally = getattr(stock_method, "__module__", None) != cls.stock_class.__module__
            if overridden or patched_globally:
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


@cache
def _combine(overlay: type, original: type) -> Any:
    return type(original.__name__, (overlay, original), {})


def _new_module(overlay: type, original: type) -> nn.Module:
    """Users' pickles name this function and the overlay classes, so they must stay where they are."""
    return object.__new__(_combine(overlay, original))
