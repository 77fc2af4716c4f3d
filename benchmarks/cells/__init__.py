"""The rows of the benchmark table: an op, its input, and how far ahead of the fastest peer it should be.

Each module here has the name of one in ``ssd_ext.ops``, and a list ``CELLS``.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

from torch.testing import assert_close

from benchmarks.peers import Contender, Peer, with_backward
from ssd_ext import reference

assert_equal = partial(assert_close, rtol=0, atol=0)


@dataclass(frozen=True, eq=False)
class Op:
    """How the cells of one op are run and checked. Nothing is timed before it has passed its check."""

    name: str
    peers: dict[str, Peer]
    options: dict[str, Any] = field(default_factory=dict)  # keywords for the op, its twin and its peers
    differentiable: int = 0  # how many arguments, from the first, get a gradient within the timed call
    must_read: int | None = None  # the one argument that has to be read in full, for the memory floor; None for all
    agree: Callable[[Any, Any], None] = assert_equal  # compares our result with the twin's
    # These take the arguments and a result. They replace `agree` for our result, and for a peer's.
    check: Callable[[tuple, Any], None] | None = None
    check_peer: Callable[[tuple, Any], None] | None = None

    def bound(self, module: ModuleType, args: tuple, **options: Any) -> Contender:
        """The call of this op in ``ssd_ext`` or ``ssd_ext.reference``."""
        function = partial(getattr(module, self.name), **self.options, **options)
        if self.differentiable:
            return with_backward(function, *args, differentiable=self.differentiable)
        return Contender(partial(function, *args))

    def check_against_twin(self, args: tuple, result: Any) -> None:
        self.agree(result, self.bound(reference, args).run())


@dataclass(frozen=True, eq=False)
class Cell:
    op: Op
    name: str  # in test ids
    title: str  # in the table
    make: Callable[..., tuple[Any, ...]]  # gives the op's arguments; takes the data folder if `recorded`
    goal: float = 2
    recorded: bool = False
    hard: bool = False
    headline: bool = False
    threads: int | None = None
    too_slow: tuple[str, ...] = ()  # quadratic peers that would take many seconds on a CPU


def all_cells() -> list[Cell]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [cell for module in modules for cell in module.CELLS]
