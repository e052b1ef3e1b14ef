"""Classes whose attributes are typed, checked settings."""

import copy
import dataclasses
import enum
import functools
import inspect
import os
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from . import values
from .errors import UserError, nearest, unknown

_PACKAGE = __name__.partition(".")[0]


class Role(enum.Enum):
    """How a knob relates to checkpoints: `Annotated[int, Role.WEIGHTS]`. Subclasses inherit it."""

    WEIGHTS = "defines the weights, so it comes from the checkpoint and cannot change"
    KEPT = "comes from the checkpoint unless this command sets it"
    RUN = "cannot change while training goes on in one job folder"
    DATA = "names the training data, which is compared by content"
    LOCAL = "belongs to one launch and is never inherited"
    PATH = "is made absolute, so that a stored value means the same from any folder"
    FOLDER = "is a name or a folder, and is made absolute if it is a folder"


Files = Annotated[str | list[str] | None, Role.PATH]


@dataclasses.dataclass(frozen=True)
class Knob:
    kind: Any
    roles: frozenset[Role]
    owner: type


class Knobs:
    """Each public class attribute that is not a method is a knob."""

    _overridden: set[str]

    def __init__(self, **overrides: Any) -> None:
        self._overridden = set()
        for name in self.knobs():
            self.inherit(name, copy.deepcopy(getattr(type(self), name)))
        for name, value in overrides.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.inherit(name, value)
            self._overridden.add(name)

    def inherit(self, name: str, value: Any) -> None:
        """Sets a knob without counting it as the user's own override."""
        knob = self._knob(name)
        value = values.check(name, value, knob.kind)
        is_folder = Role.FOLDER in knob.roles and value and os.path.isdir(os.path.expanduser(value))
        super().__setattr__(
            name, _absolute(value) if is_folder or Role.PATH in knob.roles else value
        )

    def set_from_text(self, name: str, text: str) -> None:
        setattr(self, name, values.parse(name, text, self._knob(name).kind))

    def knob_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.knobs()}

    def overridden(self) -> set[str]:
        return set(self._overridden)

    @classmethod
    def knobs(cls) -> dict[str, Knob]:
        return _collect(cls)  # type: ignore[arg-type]

    def _knob(self, name: str) -> Knob:
        if name not in self.knobs():
            raise unknown(f"{type(self).__name__} knob", name, self.knobs())
        return self.knobs()[name]


@functools.cache
def _collect(cls: type) -> dict[str, Knob]:
    knobs: dict[str, Knob] = {}
    for owner in reversed(cls.__mro__):
        hints = inspect.get_annotations(owner, eval_str=True)
        for name in {**hints, **vars(owner)}:
            default, hint = vars(owner).get(name), hints.get(name)
            is_code = callable(default) or hasattr(default, "__get__")
            if name.startswith("_") or is_code or typing.get_origin(hint) is ClassVar:
                continue
            if not hasattr(cls, name):
                raise UserError(f"The knob {name} of {cls.__name__} needs a default value.")
            extras = getattr(hint, "__metadata__", ())
            roles = frozenset(extra for extra in extras if isinstance(extra, Role))
            if name in knobs:
                # A subclass that restates `int` only gives a new default: the bounds still hold.
                first = knobs[name]
                kind = hint if hint and typing.get_origin(hint) else first.kind
                knobs[name] = Knob(kind, first.roles | roles, first.owner)
            else:
                knobs[name] = Knob(
                    hint or (Any if default is None else type(default)), roles, owner
                )
    _refuse_misspelt(cls, knobs)
    return knobs


def _refuse_misspelt(cls: type, knobs: dict[str, Knob]) -> None:
    """A new knob that the author's own methods never read was meant to be an inherited one."""
    authored = [base for base in cls.__mro__[:-1] if base.__module__.split(".")[0] != _PACKAGE]
    read = {name for base in authored for item in vars(base).values() for name in _names_in(item)}
    for name, knob in knobs.items():
        if knob.owner in authored and name not in read:
            inherited = [other for other in knobs if knobs[other].owner is not knob.owner]
            # Methods may hand `self` to a helper, so with any method only a near miss counts.
            if not read or nearest(name, inherited, cutoff=0.8):
                raise unknown(f"{knob.owner.__name__} knob", name, inherited, "No method reads it.")


def _names_in(item: Any) -> Iterator[str]:
    for wrapper in ("fget", "func", "__wrapped__", "__code__"):
        item = getattr(item, wrapper, item)
    if isinstance(item, types.CodeType):
        yield from item.co_names
        for constant in item.co_consts:
            yield from _names_in(constant)


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict):
        return {_absolute(path): item for path, item in value.items()}
    if isinstance(value, str) and value and ":" not in value.partition("/")[0]:
        return os.path.abspath(os.path.expanduser(value))
    return value
