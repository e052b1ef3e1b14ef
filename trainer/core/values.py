"""Checks values, and command-line text, against type annotations."""

import ast
import dataclasses
import math
import types
import typing
from typing import Annotated, Any, Literal

from .errors import UserError


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds for a number, as in `Annotated[float, Range(0, below=1)]`."""

    least: float = -math.inf
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def __contains__(self, number: float) -> bool:
        return self.least <= number <= self.most and self.above < number < self.below

    def __str__(self) -> str:
        bounds = {">=": self.least, ">": self.above, "<=": self.most, "<": self.below}
        return " and ".join(f"{sign} {n}" for sign, n in bounds.items() if math.isfinite(n))


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, below=1)]
Seed = Annotated[int, Range(0, 2**32 - 1)]
FloatName = Literal["float32", "bfloat16", "float16"]

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_UNIONS = (typing.Union, types.UnionType)


class _Mismatch(Exception):
    pass


def check(name: str, value: Any, kind: Any) -> Any:
    """Returns `value` as the type `kind`, or raises an error that names `name`."""
    return _first_fit(name, [value], kind)


def parse(name: str, text: str, kind: Any) -> Any:
    """Reads command-line text as the type `kind`. Strings need no quotes, even inside lists."""
    try:
        return _first_fit(name, [*_literals(text), text], kind)
    except RecursionError:
        raise UserError(f"The value of {name} is nested too deeply.") from None


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        bounds = [str(extra) for extra in arguments[1:] if isinstance(extra, Range)]
        return " ".join([describe(arguments[0]), *bounds])
    if origin in _UNIONS:
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(describe, arguments))}]"
    return {type(None): "None", Ellipsis: "..."}.get(kind) or getattr(kind, "__name__", str(kind))


def _literals(text: str) -> list[Any]:
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    try:
        return [ast.literal_eval(text)]
    except (ValueError, SyntaxError, TypeError, MemoryError):
        pass
    if text.startswith(("[", "{")):
        import yaml

        try:
            return [yaml.safe_load(text)]
        except yaml.YAMLError:
            pass
    return []


def _first_fit(name: str, readings: list[Any], kind: Any) -> Any:
    for value in readings:
        try:
            return _convert(value, kind)
        except _Mismatch:
            continue
    raise UserError(f"{name} must be {describe(kind)}, not {readings[-1]!r:.200}.")


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        value = _convert(value, arguments[0])
        ranges = [extra for extra in arguments[1:] if isinstance(extra, Range)]
        if value is None or all(value in bounds for bounds in ranges):
            return value
    elif origin in _UNIONS:
        for option in arguments:
            try:
                return _convert(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is None:
        return _convert_plain(value, kind)
    elif isinstance(value, dict) and issubclass(dict, origin):
        return {_convert(k, arguments[0]): _convert(v, arguments[1]) for k, v in value.items()}
    elif isinstance(value, list | tuple) and origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(kinds) == len(value):
            return tuple(map(_convert, value, kinds))
    elif isinstance(value, list | tuple) and issubclass(list, origin):
        return [_convert(item, arguments[0]) for item in value]
    raise _Mismatch


def _convert_plain(value: Any, kind: type) -> Any:
    if kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and abs(value) < 1e300 and (kind is float or value == int(value)):
            return kind(value)
    elif kind is str and hasattr(value, "__fspath__"):
        return str(value)
    elif kind in (list, tuple) and isinstance(value, list | tuple):
        return kind(value)
    elif isinstance(value, kind):
        return value
    raise _Mismatch
