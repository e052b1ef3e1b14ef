"""Classes whose attributes are typed, checked settings."""

import annotationlib
import copy
import dataclasses
import enum
import functools
import os
import sys
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from ..core.errors import UserError, nearest, unknown
from . import values
from .authored import authored_classes, names_read_by
from .help import instead_of


class Role(enum.Enum):
    """How a knob relates to checkpoints: `Annotated[int, Role.WEIGHTS]`. Subclasses inherit it."""

    WEIGHTS = "defines the weights, so it comes from the checkpoint and cannot change"
    KEPT = "comes from the checkpoint unless this command sets it"
    DTYPE = "is the compute dtype: a checkpoint is run in its own unless this command sets it"
    RUN = "cannot change while training goes on in one job folder"
    DATA = "names the training data, which is compared by content"
    LOCAL = "belongs to one launch and is never inherited"
    PATH = "is made absolute, so that a stored value means the same from any folder"
    FOLDER = "is a name or a path, and is made absolute if it is a folder or a JSON file"


Files = Annotated[str | list[str] | None, Role.PATH]


@dataclasses.dataclass(frozen=True)
class Knob:
    """A setting's type, its roles, and the class that introduced it."""

    kind: Any
    roles: frozenset[Role]
    owner: type


class Knobs:
    """Each public class attribute that is not a method is a knob."""

    _overridden: set[str]
    _is_frozen = False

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
        if self._is_frozen:
            raise UserError(
                f"{name} cannot change once the experiment is resolved. Set it in the class, the "
                "constructor or the command line."
            )
        value = values.check(name, value, knob.kind)
        is_path = Role.PATH in knob.roles or (Role.FOLDER in knob.roles and _is_local(value))
        super().__setattr__(name, _absolute(value) if is_path else value)

    def with_knobs(self, **overrides: Any) -> Self:
        """A copy, which is not frozen."""
        changed = copy.deepcopy(self)
        changed._is_frozen = False
        for name, value in overrides.items():
            setattr(changed, name, value)
        return changed

    def frozen(self) -> Self:
        """Returns this object, whose knobs can now no longer be set."""
        self._is_frozen = True
        return self

    def set_from_text(self, name: str, text: str) -> None:
        setattr(self, name, values.parse(name, text, self._knob(name).kind))

    def knob_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.knobs()}

    def overridden(self) -> set[str]:
        return set(self._overridden)

    @classmethod
    def knobs(cls) -> dict[str, Knob]:
        return _collect(cls)  # type: ignore[arg-type]

    @classmethod
    def check_names(cls) -> None:
        """Refuses a misspelt knob. It needs no types, which a module may define further down."""
        _refuse_misspelt(cls)

    def _knob(self, name: str) -> Knob:
        if name in self.knobs():
            return self.knobs()[name]
        if advice := instead_of(name):
            raise UserError(f"Unknown {type(self).__name__} knob '{name}'. {advice}")
        raise unknown(f"{type(self).__name__} knob", name, self.knobs())


@functools.cache
def _collect(cls: type) -> dict[str, Knob]:
    _refuse_misspelt(cls)
    knobs: dict[str, Knob] = {}
    for owner, name, written in _declarations(cls):
        hint, default = _evaluate(owner, name, written), vars(owner).get(name)
        roles = frozenset(_roles_in(hint))
        if first := knobs.get(name):
            # A subclass that restates `int` only gives a new default: the bounds still hold.
            kind = hint if typing.get_origin(hint) else first.kind
            knobs[name] = Knob(kind, first.roles | roles, first.owner)
        else:
            knobs[name] = Knob(hint or (Any if default is None else type(default)), roles, owner)
    return knobs


def _declarations(cls: type) -> Iterator[tuple[type, str, Any]]:
    """Each class that names a knob, bases first, with the knob's annotation if it has one."""
    unresolved = annotationlib.Format.FORWARDREF
    for owner in reversed(cls.__mro__):
        hints = annotationlib.get_annotations(owner, format=unresolved)
        for name in {**hints, **vars(owner)}:
            default, hint = vars(owner).get(name), hints.get(name)
            if name.startswith("_") or callable(default) or hasattr(default, "__get__"):
                continue
            if isinstance(hint, str):
                hint = annotationlib.ForwardRef(hint, owner=owner).evaluate(format=unresolved)
            if ClassVar in (hint, typing.get_origin(hint)):
                continue
            if not hasattr(cls, name):
                raise UserError(f"The knob {name} of {cls.__name__} needs a default value.")
            yield owner, name, hint


def _evaluate(owner: type, name: str, hint: Any) -> Any:
    if hint is None:
        return None
    holder = types.SimpleNamespace(__annotations__={name: hint})
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        resolved = typing.get_type_hints(holder, names, dict(vars(owner)), include_extras=True)
        return values.without_aliases(resolved[name])
    except NameError as error:
        raise UserError(
            f"The type of the knob {name} of {owner.__name__} is unknown: {error}. Values are "
            "checked against it, so define it outside `if TYPE_CHECKING`."
        ) from None


def _roles_in(hint: Any) -> Iterator[Role]:
    for part in typing.get_args(hint):
        yield from [part] if isinstance(part, Role) else _roles_in(part)


def _refuse_misspelt(cls: type) -> None:
    """A new knob that the author's own methods never read was meant to be an inherited one."""
    authored = authored_classes(cls)
    read = names_read_by(authored)
    owners: dict[str, type] = {}
    for owner, name, _ in _declarations(cls):
        owners.setdefault(name, owner)
    for name, owner in owners.items():
        if owner in authored and name not in read:
            inherited = [other for other in owners if owners[other] is not owner]
            # Methods may hand `self` to a helper, so with any method only a near miss counts.
            if not read or nearest(name, inherited, cutoff=0.8):
                raise unknown(
                    f"{owner.__name__} knob",
                    name,
                    inherited,
                    f"No method reads it. {instead_of(name) or ''}".strip(),
                )


def _is_local(name: str | None) -> bool:
    path = os.path.expanduser(name or "")
    return os.path.isdir(path) or (path.lower().endswith(".json") and os.path.isfile(path))


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict):
        # It maps either paths to weights, or names to paths.
        return {
            _absolute(key) if isinstance(x, float) else key: _absolute(x)
            for key, x in value.items()
        }
    if isinstance(value, str) and value and ":" not in value.partition("/")[0]:
        return os.path.abspath(os.path.expanduser(value))
    return value
