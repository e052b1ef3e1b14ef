"""Settings that may change between two launches of one run: `--runtime.key=value`."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any, Literal

from ml_collections import ConfigDict

from ..core.errors import UserError, unknown
from . import values

Table = dict[str, tuple[Any, Any]]
"""Each setting's type and default."""

SETTINGS: Table = {
    "cache_dir": (str, ""),
    "compile_cache": (bool, True),
    "cpu_kernels": (bool, True),
    "tune_allocator": (bool, True),
    "prefetch_batches": (values.Count, 4),
    "follow_timeout_seconds": (values.Positive, 600.0),
    "poll_seconds": (values.Positive, 0.5),
    "profile_steps": (list[values.Count], []),
    "max_queue": (values.Count, 1024),
    "shutdown_seconds": (values.Positive, 60.0),
    "tracker_seconds": (values.Positive, 20.0),
    "detect_cluster": (bool, True),
    "expected_platform": (Literal["", "gpu", "tpu"], ""),
    "expected_devices": (values.Natural, 0),
    "connect_timeout_seconds": (values.Count, 600),
    "heartbeat_timeout_seconds": (values.Count, 40),
    "watchdog_seconds": (values.Positive, 600.0),
    "watchdog_exits": (bool, False),
}


def make_runtime(
    overrides: Mapping[str, Any] | ConfigDict | None = None, settings: Table = SETTINGS
) -> ConfigDict:
    found = {key: default for key, (_, default) in settings.items()}
    for key, value in (overrides or {}).items():
        if key not in settings:
            raise unknown("runtime setting", key, settings)
        read = values.parse if isinstance(value, str) else values.check
        found[key] = read(f"runtime.{key}", value, settings[key][0])
    return ConfigDict(found, convert_dict=False).lock()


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
