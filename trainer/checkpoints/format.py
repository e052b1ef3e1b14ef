"""What a checkpoint is on disk.

    checkpoint_00000100/
        state/          Orbax: every array, by dotted name
        assets.json     the tokenizer and whatever else defines the model
        manifest.json   knobs, data position, shapes and checksums; written last

A step exists once its manifest does. Nothing in it is pickled or executed.
"""

import concurrent.futures
import dataclasses
import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash
from etils import epath

from ..core import files
from ..core.errors import RunError, UserError

FORMAT_VERSION = 1
MANIFEST, ASSETS, STATE = "manifest.json", "assets.json", "state"
_NAME = re.compile(r"checkpoint_(\d{8,})")


class Damaged(RunError):
    """A checkpoint is not as it was written."""

    def __init__(self, path: epath.Path, fault: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {fault}.")


class StorageError(RunError):
    """A checkpoint could not be written or read, through no fault of the experiment."""


class Origin(NamedTuple):
    """What the restore flags said when a line of training started."""

    folder: str | None
    """None is the job's own."""
    step: int | str | None


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """What a checkpoint says about itself, beside its arrays."""

    step: int
    id: str
    """Tells apart two checkpoints of one step, as after going back."""
    saved_at: float
    experiment: str
    knobs: dict[str, Any]
    overridden: list[str]
    """The knobs that were set by the user, not by the experiment."""
    data_position: int
    data_fingerprint: str
    origin: Origin | None = None
    best: dict[str, Any] | None = None
    """The best evaluation so far: `step`, `value` and `evaluations_since`."""
    tokens_seen: int | None = None
    """None in a job that began before these were counted."""
    arrays: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """Name to [shape, dtype]."""
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)


def step_folder(root: epath.Path, step: int) -> epath.Path:
    return root / f"checkpoint_{step:08d}"


def step_of(path: epath.Path) -> int | None:
    match = _NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def list_steps(root: epath.Path) -> list[int]:
    found = {step_of(path): path for path in root.iterdir()} if root.is_dir() else {}
    # A local folder gets its name only when whole, so there a lost manifest is damage. A bucket
    # cannot rename, so there it means a save under way.
    return sorted(
        step
        for step, path in found.items()
        if step is not None and (not files.is_remote(root) or (path / MANIFEST).exists())
    )


def write_manifest(folder: epath.Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    files.write_checked_json(folder / MANIFEST, content)


def read_manifest(folder: epath.Path) -> Manifest:
    content = files.read_checked_json(folder / MANIFEST, needs_checksum=True)
    if not content:
        raise Damaged(folder, f"{MANIFEST} is missing or altered")
    version = content.pop("format_version")
    if version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this meshloop reads format "
            f"{FORMAT_VERSION}. Upgrade meshloop."
        )
    if content["knobs"].get("lora_rank") or content["knobs"].get("prefix_length"):
        # Before that knob existed, adapters were all that such a job trained.
        content["knobs"].setdefault("train_new_weights", False)
    content["origin"] = content["origin"] and Origin(*content["origin"])
    return Manifest(**content)


def list_files(folder: epath.Path) -> list[str]:
    def names(path: epath.Path) -> list[str]:
        if not path.is_dir():
            return [str(path.relative_to(folder))]
        return [name for child in path.iterdir() for name in names(child)]

    return sorted(names(folder))


def checksums(folder: epath.Path, names: Iterable[str]) -> dict[str, str]:
    """Orbax restores a flipped bit without complaint, so every file gets a checksum of ours."""

    def checksum(name: str) -> tuple[str, str]:
        try:
            with (folder / name).open("rb") as file:
                return name, hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        except FileNotFoundError:
            return name, "missing"

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return dict(pool.map(checksum, names))
