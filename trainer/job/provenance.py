"""All that decides a result, as one digest. A stored result is reused only while that holds.

Nothing is picked by hand: it takes every knob, the whole resolved config, what checkpoints
carry, the data, and all the code.
"""

import dataclasses
import functools
import glob
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
import jax
import numpy as np
import xxhash
from etils import epath

from ..config.authored import authored_classes
from ..config.knobs import Role
from ..core import code, files
from ..core.protocols import Assets
from ..data.io.cache import content_digest
from ..distributed import processes
from .session import Session


class Provenance:
    """Digests of all that decides one pass over one dataset, apart from the weights."""

    def __init__(self, session: Session, dataset: Any, content: Any) -> None:
        """`content` changes whenever the data, or anything else that the pass reads, does."""
        experiment, config = session.experiment, session.config_of(dataset)
        knobs, values = experiment.knobs(), experiment.knob_values()
        local = {name: values.pop(name) for name in knobs if Role.LOCAL in knobs[name].roles}
        authored = authored_classes(type(experiment))
        self._packages = {base.__module__.partition(".")[0] for base in authored}
        self._modules = code.users_modules(self._packages)
        # An author's own code may read any file that its knobs or its dataset name.
        named = [values[name] for name in values if knobs[name].owner in authored]
        named += [] if _is_ours(type(dataset)) else [config]
        self.data = files.digest(content)
        settings = files.digest(
            self.data,
            _described([type(experiment), *authored, values, session.configs["task"], config]),
            experiment.assets.values,
            [_file_state(path, session) for path in _paths_in(named, folders=not content)],
            [code.own_digest(), code.libraries(), self._modules],
        )
        self.settings = processes.on_leader(lambda: settings)  # All must decide alike.
        self.devices = files.digest(local, str(session.backend), jax.process_count())
        """These change a result by rounding alone, so work under way may go on across them."""

    def later_modules(self) -> dict[str, str]:
        """The user's modules that were imported only as the pass ran."""
        loaded = code.users_modules(self._packages)
        return {path: code.file_digest(path) or "" for path in loaded.keys() - self._modules.keys()}


def are_unchanged(modules: dict[str, str]) -> bool:
    return all(code.file_digest(path) == digest for path, digest in modules.items())


def _is_ours(item: Any) -> bool:
    return item.__module__.partition(".")[0] == code.PACKAGE


def _described(value: Any) -> Any:
    """As JSON. An object with no better form gives its `repr`, which at worst never matches."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Assets():
            return "assets"
        case fdl.Buildable():
            return _described([fdl.get_callable(value), dict(fdl.ordered_arguments(value))])
        case functools.partial():
            return _described([value.func, value.args, value.keywords])
        case dict():
            return [_described(item) for item in value.items()]
        case list() | tuple():
            return [_described(item) for item in value]
        case set() | frozenset():
            return sorted(map(repr, _described(list(value))))
        case np.ndarray() | jax.Array():  # Their `repr` leaves most elements out.
            return [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]
    if hasattr(value, "__qualname__"):
        return _described_code(value)
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return _described([type(value), fields])
    return repr(value)


def _described_code(item: Any) -> Any:
    """A class or a function. Its module's file stands for it, where there is one."""
    name = [getattr(item, "__module__", None), item.__qualname__]
    module = sys.modules.get(name[0] or "")
    if name[0] == "__main__" and not getattr(module, "__file__", None):
        return uuid.uuid4().hex  # A notebook's cells may have changed in any way.
    if "<locals>" in item.__qualname__ or hasattr(item, "__self__"):
        return [*name, code.THIS_PROCESS, _serial_of(item)]  # It may have captured anything.
    return name


@functools.cache
def _serial_of(item: Any) -> str:
    return uuid.uuid4().hex


def _paths_in(value: Any, folders: bool) -> Iterator[str]:
    if isinstance(value, fdl.Buildable):
        value = dict(fdl.ordered_arguments(value))
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _paths_in(item, folders)
    elif isinstance(value, str | os.PathLike) and "\0" not in (text := os.fspath(value)):
        is_pattern = "*" in text and "." in text and not os.path.exists(text)
        for path in sorted(glob.glob(text)) if is_pattern else [text]:
            if os.path.isfile(path) or (folders and os.path.isdir(path) and path.strip("./")):
                yield path


def _file_state(path: str, session: Session) -> Any:
    if os.path.isfile(path):
        return content_digest(epath.Path(path), session.runtime)
    inside = sorted(os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    return [(name, (state := os.lstat(name)).st_size, state.st_mtime_ns) for name in inside]
