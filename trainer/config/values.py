"""Checks values, and command-line text, against type annotations."""

import ast
import dataclasses
import math
import typing
import warnings
from typing import Annotated, Any, Literal

from ..core.errors import UserError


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
_PROSE = "prose"
Texts = Annotated[str | list[str], _PROSE]
"""Free text, or a list of such. Text may itself stand in brackets, as `[/INST]` does."""


class _Word(str):
    """An unquoted item of a list or a map. The wanted type decides what it means."""


class _Mismatch(Exception):
    pass


def check(name: str, value: Any, kind: Any) -> Any:
    """Returns `value` as the type `kind`, or raises an error that names `name`."""
    return _first_fit(name, value, [value], kind)


def parse(name: str, text: str, kind: Any) -> Any:
    """Reads command-line text as the type `kind`. Strings need no quotes, even inside lists."""
    try:
        readings = [*_literals(text), *_unquoted(text), text]
        is_one_word = type(readings[0]) is list and list(map(type, readings[0])) == [_Word]
        if is_one_word and _is_prose(kind):
            raise UserError(
                f"{name}={text} could be text in brackets, or a list of one. For the text, "
                f'write "{text!r}" with both quotes; otherwise leave the brackets out.'
            )
        may_be_an_item = readings == [text] and text and not {*"[,"} & {*text}
        return _first_fit(name, text, [text, [text]] if may_be_an_item else readings, kind)
    except RecursionError:
        raise UserError(f"The value of {name} is nested too deeply.") from None


def without_aliases(kind: Any) -> Any:
    """`kind`, with every name from a `type` statement replaced by what it stands for."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, typing.TypeAliasType):
        return without_aliases(kind.__value__)
    if isinstance(origin, typing.TypeAliasType):
        return without_aliases(origin.__value__[arguments])
    plain = tuple(map(without_aliases, arguments))
    return kind if plain == arguments else origin[plain]


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        bounds = [str(extra) for extra in arguments[1:] if isinstance(extra, Range)]
        return " ".join([describe(arguments[0]), *bounds])
    if origin is typing.Union:
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(describe, arguments))}]"
    return {type(None): "None", Ellipsis: "..."}.get(kind) or getattr(kind, "__name__", str(kind))


def _is_prose(kind: Any) -> bool:
    return any(part is _PROSE or _is_prose(part) for part in typing.get_args(kind))


def _literals(text: str) -> list[Any]:
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as a pattern's `\.`.
            return [ast.literal_eval(text)]
    except ValueError, SyntaxError, TypeError, MemoryError:
        return []


def _unquoted(text: str) -> list[Any]:
    """YAML gives the structure alone. Its own types would make 8 of `010`, and 750 of `12:30`."""
    if not text.startswith(("[", "{")):
        return []
    import yaml

    def read(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [read(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {read(key): read(item) for key, item in node.value}
        return node.value if getattr(node, "style", None) else _Word(node.value)

    try:
        syntax = yaml.AliasToken | yaml.AnchorToken | yaml.TagToken
        is_plain = not any(isinstance(token, syntax) for token in yaml.scan(text))
        return [read(yaml.compose(text, yaml.BaseLoader))] if is_plain else []
    except yaml.YAMLError, TypeError:
        return []


def _meaning(value: Any) -> Any:
    """With no type to go by, a word is a number, true, false or none if it reads as one."""
    if isinstance(value, list):
        return [_meaning(item) for item in value]
    if isinstance(value, dict):
        return {str(k) if isinstance(k, _Word) else k: _meaning(v) for k, v in value.items()}
    return [*_literals(value), str(value)][0] if isinstance(value, _Word) else value


def _first_fit(name: str, shown: Any, readings: list[Any], kind: Any) -> Any:
    for value in readings:
        try:
            return _convert(value, kind)
        except _Mismatch:
            continue
    raise UserError(f"{name} must be {describe(kind)}, not {shown!r:.200}.")


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _meaning(value)
    if isinstance(value, _Word) and origin is not Annotated:
        is_none = type(None) in arguments and _meaning(value) is None
        is_text = kind is str or (origin is Literal and value in arguments)
        if is_none or origin is not typing.Union:
            value = str(value) if is_text else _meaning(value)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        ranges = [extra for extra in arguments[1:] if isinstance(extra, Range)]
        if value is None or all(value in bounds for bounds in ranges):
            return value
    elif origin is typing.Union:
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
            return tuple(map(_convert, value, kinds, strict=True))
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
        return kind(_meaning(value))
    elif isinstance(value, kind):
        return _meaning(value) if kind is dict else value
    raise _Mismatch
