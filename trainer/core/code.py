"""Digests of the code that is running: meshloop's, the libraries' and the user's."""

import functools
import hashlib
import os
import pathlib
import site
import sys
import sysconfig
import time
import types
import uuid
from collections.abc import Collection

from . import files

PACKAGE = __name__.partition(".")[0]
THIS_PROCESS = uuid.uuid4().hex
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
_TICK = 0.05  # Seconds; a process's start is known only so well.
_first_seen: dict[str, tuple[object, str]] = {}


@functools.cache
def own_digest() -> str:
    top = pathlib.Path(__file__).parents[2]
    package = pathlib.Path(sys.modules[PACKAGE].__path__[0])
    folders = package, top / "configs", top / "trainer"
    return files.digest([folder_digest(folder) for folder in folders])


@functools.cache
def folder_digest(folder: pathlib.Path) -> str:
    return files.digest([file_digest(str(path)) for path in sorted(folder.rglob("*.py"))])


@functools.cache
def libraries() -> list[str]:
    """The name and version of everything that is installed, and Python's own."""
    folders = [pathlib.Path(entry) for entry in sys.path if entry.endswith("-packages")]
    names = {path.stem for folder in folders for path in folder.glob("*.dist-info")}
    return [sys.version, *sorted(names)]


def file_digest(path: str) -> str | None:
    try:
        return hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest()[:32]
    except OSError:
        return None


def users_modules(packages: Collection[str] = ()) -> dict[str, str]:
    """The digest, by path, of each loaded module that is not installed or is in `packages`."""
    found = {}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if not issubclass(type(module), types.ModuleType):
            continue
        # A lazy module would load something for any attribute that it is asked for.
        known = object.__getattribute__(module, "__dict__")
        path = known.get("__file__")
        if not isinstance(path, str) or top == PACKAGE or "meshloop.cli" in _homes(name, known):
            continue
        if top in packages or not (path.startswith(_INSTALLED) or "-packages/" in path):
            found[os.path.abspath(path)] = _as_loaded(path, known.get("__spec__"))
    return found


def _homes(name: str, members: dict[str, object]) -> list[object]:
    """`main.py`, `meshloop` and `python -m meshloop` are one command, not the user's code."""
    return [getattr(members.get("main"), "__module__", None)] if name == "__main__" else []


def _as_loaded(path: str, spec: object) -> str:
    """A file that was edited while this process lived may not be what it imported, so its digest
    then holds for this process alone. Each import makes a new spec."""
    if path not in _first_seen or _first_seen[path][0] is not spec:
        is_settled = not os.path.exists(path) or os.path.getmtime(path) < launched_at() + _TICK
        digest = file_digest(path) or ""
        _first_seen[path] = spec, digest if is_settled else files.digest(digest, THIS_PROCESS)
    return _first_seen[path][1]


@functools.cache
def launched_at() -> float:
    """When this process began, imports included."""
    try:
        ticks = int(pathlib.Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return booted_at + ticks / os.sysconf("SC_CLK_TCK")
    except OSError, AttributeError:
        import psutil

        return psutil.Process().create_time()
