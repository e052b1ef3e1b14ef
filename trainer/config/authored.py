"""Finds a user's own classes among an experiment's bases, and the names that their methods read."""

import types
from collections.abc import Iterator
from typing import Any

from ..core.code import PACKAGE


def authored_classes(cls: type) -> list[type]:
    """`cls` and its bases, without meshloop's own."""
    return [base for base in cls.__mro__[:-1] if base.__module__.split(".")[0] != PACKAGE]


def names_read_by(classes: list[type], without: str = "") -> set[str]:
    """The names that their methods use, but for the method `without`."""
    return {
        name
        for base in classes
        for key, item in vars(base).items()
        # Python keeps a function of its own there, which evaluates annotations.
        if key != without and not key.startswith("__annotate")
        for name in _names_in(item)
    }


def _names_in(item: Any) -> Iterator[str]:
    """The attributes that a method reads, and its strings, by which it may name a knob too."""
    for wrapper in ("fget", "func", "__wrapped__", "__code__"):
        item = getattr(item, wrapper, item)
    if isinstance(item, types.CodeType):
        yield from item.co_names
        constants = list(item.co_consts)
        for constant in constants:
            if isinstance(constant, tuple | frozenset):
                constants += constant
            yield from [constant] if isinstance(constant, str) else _names_in(constant)
