"""Settings that may change between two launches of one run: `--runtime.key=value`."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from . import values
from .errors import UserError, unknown

_SETTINGS: dict[str, tuple[Any, Any]] = {
    "cache_dir": (str, ""),
    "compile_cache": (bool, True),
    "tune_allocator": (bool, True),
    "prefetch_batches": (values.Count, 4),
    "follow_timeout_seconds": (values.Positive, 600.0),
    "poll_seconds": (values.Positive, 0.5),
}


def make_runtime(overrides: Mapping[str, Any] | ConfigDict | None = None) -> ConfigDict:
    runtime = ConfigDict({key: default for key, (_, default) in _SETTINGS.items()}).lock()
    for key, value in (overrides or {}).items():
        if key not in _SETTINGS:
            raise unknown("runtime setting", key, _SETTINGS)
        read = values.parse if isinstance(value, str) else values.check
        runtime[key] = read(f"runtime.{key}", value, _SETTINGS[key][0])
    return runtime


def cache_folder(runtime: ConfigDict, name: str) -> pathlib.Path:
    """A folder that only this user can write to, since compiled code is loaded from it."""
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "meshloop")
    folder = (pathlib.Path(runtime.cache_dir or home) / name).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error}. Set --runtime.cache_dir.") from None
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise UserError(f"Other users can write to {folder}. Set a private --runtime.cache_dir.")
    return folder
