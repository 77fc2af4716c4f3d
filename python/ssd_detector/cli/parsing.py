"""Read a command's options from its dataclass, with one style of ``--help`` for all commands.

A field's docstring is its help. A default of ``None`` or ``()`` means "not given" and is not shown, so the docstring
says what happens then. Metavars follow from the type and name, unless a field has its own ``tyro.conf.arg``.
"""

import dataclasses
from copy import copy
from dataclasses import MISSING, Field, fields, is_dataclass, make_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro
from tyro.conf import DisallowNone, FlagCreatePairsOff, Positional, arg

_METAVARS = {int: "N", float: "X", Path: "PATH"}


def parse(options: type, program: str, arguments: list[str]) -> Any:
    """An instance of the dataclass ``options``. Help, and a mistake in the arguments, raise ``SystemExit``."""
    return tyro.cli(_with_plain_help(options), prog=program, args=arguments, config=(DisallowNone,))


def _with_plain_help(options: Any) -> type:
    hints = get_type_hints(options, include_extras=True)
    annotated = [(field.name, _annotate(field, hints[field.name]), _default(field)) for field in fields(options)]
    frozen = options.__dataclass_params__.frozen
    namespace = {"__doc__": options.__doc__}
    return make_dataclass(options.__name__, annotated, bases=(options,), frozen=frozen, namespace=namespace)


def _default(own: Field) -> Any:
    """A group of options loses its default, which is of the class that it had before, and needs none."""
    return (
        dataclasses.field(kw_only=True) if is_dataclass(own.default) or is_dataclass(own.default_factory) else copy(own)
    )


def _annotate(field: Field, hint: Any) -> Any:
    kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if is_dataclass(kind):
        return Annotated[(_with_plain_help(kind), arg(), *marks)]
    positional = Positional in marks
    if field.default is False:
        marks.append(FlagCreatePairsOff)
    silent = positional or field.default is False or field.default in (None, ())
    shown = "" if silent else "(required)" if field.default is field.default_factory is MISSING else None
    metavar = None if bool in (kind, *get_args(kind)) else _metavar(field.name, kind, positional)
    return Annotated[(kind, arg(metavar=metavar, help_behavior_hint=shown), *marks)]


def _metavar(name: str, kind: Any, positional: bool) -> str:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part not in (NoneType, ...)]
    if origin in (Union, UnionType):
        return "|".join(dict.fromkeys(_metavar(name, part, positional) for part in parts))
    if origin is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    if origin is tuple and ... not in get_args(kind):
        return " ".join(_metavar(name, part, positional) for part in parts)
    if parts:
        return _metavar(name, parts[0], positional) + "..."
    return name.upper() if positional else _METAVARS.get(kind, name.rpartition("_")[2].upper())
