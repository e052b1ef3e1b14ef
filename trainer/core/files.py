"""Small file operations that local folders and buckets share."""

import contextlib
import fcntl
import fnmatch
import glob
import hashlib
import importlib.util
import json
import math
import os
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from .errors import UserError

_drafts: set[pathlib.Path] = set()


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def resolve(path: epath.PathLike) -> epath.Path:
    if not is_remote(path):
        return epath.Path(os.path.realpath(os.path.expanduser(path)))
    if not str(path).startswith("gs://"):
        raise UserError(f"{path}: only local paths and gs:// are supported.")
    if "\\" in str(path):
        raise UserError(f"{path}: a name in a bucket cannot hold a backslash.")
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{path} needs meshloop's 'gcs' extra: pip install '.[gcs]'.")
    import fsspec

    # Other processes write to the bucket, so a remembered listing would be stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def tensorstore_spec(folder: epath.Path) -> dict[str, str]:
    if not is_remote(folder):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, path = str(folder).removeprefix("gs://").partition("/")
    driver = os.environ.get("TENSORSTORE_GCS_BACKEND", "gcs")  # Orbax reads this too.
    return {"driver": driver, "bucket": bucket, "path": f"{path}/"}


def make_folder(path: epath.Path) -> None:
    """In a bucket, a folder exists only while it holds a file."""
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        (path / ".keep").write_bytes(b"")


def matching(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """The entries whose names match. epath's own glob takes the folder for a pattern too."""
    try:
        return sorted(path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern))
    except FileNotFoundError, NotADirectoryError:
        return []


def under(folder: epath.Path) -> Iterator[epath.Path]:
    """The files at any depth, in order, but for hidden ones."""
    for path in matching(folder, "[!.]*"):
        yield from under(path) if path.is_dir() else [path]


def remove(path: os.PathLike[str]) -> None:
    """A local file or folder, if it is there. Of a symbolic link, only the link goes."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        pathlib.Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def draft_of(path: os.PathLike[str]) -> Iterator[pathlib.Path]:
    """A hidden name to write under, beside `path` if that is local. What is left there goes."""
    name = pathlib.Path(path).name
    folder = pathlib.Path(tempfile.gettempdir()) if is_remote(path) else pathlib.Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{name}.{uuid.uuid4().hex[:8]}.tmp"
    _drafts.add(draft)
    try:
        yield draft
    finally:
        remove(draft)
        _drafts.discard(draft)


@contextlib.contextmanager
def atomic_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A local folder to fill, which appears at `path` whole. It replaces only an empty one."""
    for other in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
        # A killed process leaves its draft behind. A live one locks it before it writes there.
        with contextlib.suppress(OSError):
            if any(other.iterdir()):
                with _flocked(other):
                    remove(other)
    with draft_of(path) as draft, contextlib.ExitStack() as stack:
        draft.mkdir()
        with contextlib.suppress(OSError):  # Where folders cannot be locked, none is removed.
            stack.enter_context(_flocked(draft))
        yield draft
        for written in (*draft.iterdir(), draft):
            make_durable(written)
        os.replace(draft, path)


@contextlib.contextmanager
def _flocked(folder: pathlib.Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_drafts() -> None:
    """For a process that is about to exit without unwinding."""
    for draft in list(_drafts):
        with contextlib.suppress(OSError):
            remove(draft)


def publish(draft: str | os.PathLike[str], path: epath.Path, durable: bool = True) -> None:
    """Gives a whole local file its final name, which may be in a bucket."""
    if is_remote(path):
        with open(draft, "rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        os.unlink(draft)
        return
    if durable:
        make_durable(draft)
    os.replace(draft, path)


def make_durable(path: epath.PathLike) -> None:
    """Returns once a file's content, or a folder's list of names, would survive a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def atomic_writer(path: epath.Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Readers see the old content or all of the new."""
    with draft_of(path) as draft:
        with draft.open("wb") as file:
            yield file
        publish(draft, path, durable)


def write_text(path: epath.Path, text: str, durable: bool = True) -> None:
    with atomic_writer(path, durable) as file:
        file.write(text.encode())


def write_json(path: epath.Path, value: Any, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=1), durable)


def read_json(path: epath.Path) -> Any:
    """The content of a file of our own, or None if it is absent or unreadable."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None


def write_checked_json(path: epath.Path, content: dict[str, Any], durable: bool = True) -> None:
    """With a checksum, since a flipped bit often leaves valid JSON."""
    write_json(path, content | {"checksum": digest(content)}, durable)


def read_checked_json(path: epath.Path, needs_checksum: bool = False) -> dict[str, Any]:
    """Empty if the file is absent or altered. Earlier versions wrote some without a checksum."""
    content = read_json(path)
    if not isinstance(content, dict):
        return {}
    if "checksum" not in content:
        return {} if needs_checksum else content
    return content if content.pop("checksum") == digest(content) else {}


def json_line(record: dict[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity: at the top level of a record they become null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
    return json.dumps(finite, default=str).encode() + b"\n"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]
