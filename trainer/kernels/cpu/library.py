"""Loads the kernels' machine code into this process, and compiles what the cache lacks.

The cache holds plain object files, so a warm start imports no Numba and unpickles nothing.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import json
import os
import pathlib
import threading
from typing import Any

import filelock
from etils import epath

from ...core import console, files
from . import convention
from .convention import SHARED_AT, symbol
from .tiles import Tile

_SHARED_BYTES = 2**16
_LONGEST_WAIT = 60

_folder: pathlib.Path | None = None
_addresses: dict[str | Tile, int] = {}
_lock = threading.RLock()


def use_cache(folder: pathlib.Path | None) -> None:
    global _folder
    _folder = folder


def address_of(name: str | Tile) -> int:
    """Of a tile's code, or of a routine such as `products.multiply`."""
    with _lock:
        if name not in _addresses:
            needs, code = _cached(name)
            for other in needs:
                address_of(other)
            _addresses[name] = _link(code, symbol(name))
        return _addresses[name]


def set_entry(place: int, *words: int) -> None:
    """Compiled programs outlive this process, so they name code by its place in a table."""
    (ctypes.c_int64 * len(words)).from_address(_shared() + SHARED_AT["table"] + place)[:] = [*words]


@functools.cache
def start_threads() -> None:
    """One for each core but the caller's. They sleep until there is work."""
    work, thread = ctypes.c_void_p(address_of("threads.work")), ctypes.c_void_p()
    for _ in range(thread_count() - 1):
        ctypes.CDLL(None).pthread_create(ctypes.byref(thread), None, work, None)


def thread_count() -> int:
    return os.process_cpu_count() or 1


def _cached(name: str | Tile) -> tuple[list[str], bytes]:
    if _folder is None:
        return _compile(name)
    path = _folder / f"{symbol(name)}-{_version()}"
    if found := _read(path):
        return found
    with contextlib.ExitStack() as stack:
        # Processes that start together compile once. One that cannot lock compiles for itself.
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(f"{path}.lock", _LONGEST_WAIT))
        if found := _read(path):
            return found
        needs, code = _compile(name)
        body = json.dumps(needs).encode() + b"\n" + code
        with contextlib.suppress(OSError), files.atomic_writer(epath.Path(path), False) as file:
            file.write(_checksum(path, body) + body)
        return needs, code


def _read(path: pathlib.Path) -> tuple[list[str], bytes] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    needs, _, code = content[32:].partition(b"\n")
    return (json.loads(needs), code) if content[:32] == _checksum(path, content[32:]) else None


def _checksum(path: pathlib.Path, body: bytes) -> bytes:
    """It covers the name, so code for another CPU or version is no use under this one."""
    return hashlib.sha256(path.name.encode() + body).digest()


@functools.cache
def _version() -> str:
    here, llvm = pathlib.Path(__file__).parent, _llvm()
    return files.digest(
        [path.read_text() for path in sorted(here.rglob("*.py"))],
        [importlib.metadata.version(name) for name in ("numba", "llvmlite")],
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )[:16]


def _compile(name: str | Tile) -> tuple[list[str], bytes]:
    console.say_once("Compiling kernels for this CPU, which takes some seconds.")
    from .native import compiler

    _shared()
    return compiler.compile_routine(name, machine())


def machine(cpu: str = "", features: str = "") -> Any:
    """By default, this one."""
    llvm = _llvm()
    if not cpu:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, codemodel="large", jit=True)


def _link(code: bytes, name: str) -> int:
    llvm, _ = _llvm(), _shared()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    llvm.add_symbol(name, address)
    engine.detach()  # The threads run this code until the process is gone.
    return address


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _shared() -> int:
    """The address of the threads' shared memory, which is never freed either."""
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    address, answer = libc.calloc(_SHARED_BYTES, 1), convention.metadata()
    ctypes.memmove(address + SHARED_AT["metadata"], answer, len(answer))
    libc.pthread_key_create(ctypes.c_void_p(address + SHARED_AT["key"]), libc.free)
    _llvm().add_symbol(symbol("shared"), address)
    return address
