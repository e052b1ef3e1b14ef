"""Folders of derived data that are built once, whole, and then memory-mapped."""

import hashlib
import mmap
import os
import pathlib
import shutil
from collections.abc import Callable

import numpy as np
import xxhash
from etils import epath
from ml_collections import ConfigDict
from numpy.typing import DTypeLike

from ...config.runtime import cache_folder
from ...core import files
from ...core.errors import RunError, UserError

_HASH_AFRESH_BELOW_BYTES = 2**28


def built_once(folder: pathlib.Path, build: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """Of several processes that start together, one builds and the others wait for it."""
    if folder.exists():
        return folder
    import filelock

    with filelock.FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return folder
        draft = folder.with_suffix(".unfinished")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            build(draft)
            for path in draft.iterdir():
                files.make_durable(path)
            draft.rename(folder)
        except OSError as error:
            raise RunError(
                f"Cannot write {draft}: {error}. --runtime.cache_dir moves it."
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def mapped(path: os.PathLike[str], dtype: DTypeLike, offset: int = 0) -> np.ndarray:
    if os.path.getsize(path) == offset:
        return np.zeros(0, dtype)
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    memory.madvise(mmap.MADV_RANDOM)  # Shuffled rows gain nothing from reading ahead.
    return np.frombuffer(memory, dtype, offset=offset)


def content_digest(path: epath.Path, runtime: ConfigDict) -> str:
    """A large file is read again only when its size or times have changed."""
    status, memo = path.stat(), None
    if status.length >= _HASH_AFRESH_BELOW_BYTES:
        changed = None if files.is_remote(path) else os.stat(path).st_ctime_ns
        key = files.digest(str(path), status.length, status.mtime, changed)
        memo = epath.Path(cache_folder(runtime, "digests") / key)
        if known := files.read_json(memo):
            return known
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if memo:
        files.write_json(memo, digest)
    return digest
