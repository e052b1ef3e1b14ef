"""How the kernels are called: XLA's convention for foreign functions, and our own additions."""

import ctypes
import functools
import pathlib
import re
from typing import Any

import jax

NUMBER, ARGUMENT, RESULT, ENTRY = range(4)
"""What a field of a kernel's call stands for. An entry is one of the library's table."""

SHARED_AT = {
    name: 128 * place  # Each has its own cache line, and the one that is fetched with it.
    for place, name in enumerate(
        ("lock", "job", "unclaimed", "unfinished", "sleepers", "key", "metadata", "table")
    )
}
"""Places in the memory through which the threads agree."""


def symbol(name: str | tuple[int, ...]) -> str:
    """Of a routine, or of a tile."""
    return "meshloop." + (name if isinstance(name, str) else "tile_" + "_".join(map(str, name)))


_WORD, _INT = ctypes.c_int64, ctypes.c_int32
_STRUCTS: dict[str, Any] = {}


def _struct(name: str, **fields: Any) -> Any:
    _STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return _STRUCTS[name]


_HEAD = {"struct_size": _WORD, "extension_start": _WORD}
_Version = _struct("Api_Version", **_HEAD, major_version=_INT, minor_version=_INT)
_Extension = _struct("InternalExtension", struct_size=_WORD, type=_INT, next=_WORD)
_Question = _struct("Metadata_Extension", extension_base=_Extension, metadata=_WORD)
_Metadata = _struct(
    "Metadata", struct_size=_WORD, api_version=_Version, traits=_INT, state_type_id=_WORD
)
_Buffer = _struct("Buffer", **_HEAD, dtype=_INT, data=_WORD, rank=_WORD, dims=_WORD)
_Args = _struct("Args", **_HEAD, size=_WORD, types=_WORD, args=_WORD)
_Rets = _struct("Rets", **_HEAD, size=_WORD, types=_WORD, rets=_WORD)
_Frame = _struct("CallFrame", **_HEAD, api=_WORD, ctx=_WORD, stage=_INT, args=_Args, rets=_Rets)

OFFSETS = {
    "extension": _Frame.extension_start.offset,
    "arguments": _Frame.args.offset + _Args.args.offset,
    "results": _Frame.rets.offset + _Rets.rets.offset,
    "data": _Buffer.data.offset,
    "extension type": _Extension.type.offset,
    "metadata": _Question.metadata.offset,
}


@functools.cache
def _header() -> str:
    path = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    return re.sub(r"//.*", "", path.read_text()) if path.exists() else ""


def _version(part: str) -> int | None:
    found = re.search(rf"#define XLA_FFI_API_{part} (\d+)", _header())
    return int(found[1]) if found else None


def has_changed() -> bool:
    """Whether jaxlib's own header describes something else. A struct may grow at its end."""

    def is_same(name: str, struct: Any) -> bool:
        body = re.search(rf"struct XLA_FFI_{name} \{{(.*?)\}}", _header(), re.DOTALL)
        ours = [field for field, _ in struct._fields_]
        return bool(body and re.findall(r"(\w+);", body[1])[: len(ours)] == ours)

    return _version("MAJOR") != 0 or not all(is_same(*pair) for pair in _STRUCTS.items())


def metadata() -> bytes:
    """What a handler answers when XLA asks about it."""
    version = _Version(ctypes.sizeof(_Version), 0, _version("MAJOR"), _version("MINOR"))
    return bytes(_Metadata(ctypes.sizeof(_Metadata), version))
