"""What a job folder says about its run. It needs no JAX, so it answers at once."""

import contextlib
import json
import os
from typing import Any

from etils import epath

from ..checkpoints import format
from ..core import files
from ..core.errors import UserError

METRICS = "metrics.jsonl"
_TAIL_BYTES = 2**20


def read_rows(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    return _whole_rows(path.read_bytes().splitlines(keepends=True) if path.exists() else [])


def last_row(folder: epath.Path) -> dict[str, Any]:
    path = folder / METRICS
    if not path.exists():
        return {}
    with path.open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = file.read().splitlines(keepends=True)[bool(start) :]
    return [{}, *_whole_rows(lines[-2:])][-1]


def _whole_rows(lines: list[bytes]) -> list[dict[str, Any]]:
    """A line that a crash cut short, or that damage made unreadable, is left out."""
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):
            if line.endswith(b"}\n") and isinstance((row := json.loads(line)).get("step"), int):
                rows.append(row)
    return rows


def summary_folders(job: epath.Path) -> dict[str, epath.Path]:
    """By names such as `train` and `eval_validation`, training first."""
    found = [path for path in files.matching(job / "summaries", "*") if (path / METRICS).exists()]
    found.sort(key=lambda path: path.name != "train")
    return {path.name.replace("_test_", "_", 1): path for path in found}


def newest_manifest(folder: epath.Path) -> format.Manifest | None:
    """`folder` is a job, its checkpoints, or one of those."""
    root = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    steps = [format.step_folder(root, step) for step in reversed(format.list_steps(root))]
    for path in [folder] if format.step_of(folder) is not None else steps:
        with contextlib.suppress(format.Damaged):
            return format.read_manifest(path)
    return None


def existing_job(name: epath.PathLike) -> epath.Path:
    folder = files.resolve(name)
    if not any((folder / part).is_dir() for part in ("status", "checkpoints", "summaries")):
        raise UserError(f"{folder} is not a job folder.")
    return folder


def experiment_of(*folders: Any) -> str:
    """The name of the experiment that trained in the first of these that has a checkpoint."""
    for folder in filter(None, folders):
        if manifest := newest_manifest(files.resolve(folder)):
            return manifest.experiment
    raise UserError(
        "Name an experiment, as in --model=lm.Quickstart, or a --job_log_dir that has a "
        "checkpoint. "
        "--mode=list shows the experiments."
    )
