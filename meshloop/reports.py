"""The modes that only read job folders, as Python functions. They need no JAX."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from .trainer.config import values

Folder = str | os.PathLike[str]


def status(job_log_dir: Folder, *, output_format: str = "text") -> dict[str, Any]:
    """Prints and returns a job's state, step, checkpoints and metrics."""
    from .trainer.tools.status import status

    return status(job_log_dir, is_json(output_format))


def compare(
    jobs: str | Sequence[Folder], *, output_dir: Folder | None = None, output_format: str = "text"
) -> dict[str, Any]:
    """Prints and returns how the jobs differ. With `output_dir`, it draws their curves there."""
    from .trainer.tools.compare import compare

    given = jobs.split(",") if isinstance(jobs, str) else jobs
    names = [os.fspath(job) for job in given if job]
    return compare(names, os.fspath(output_dir) if output_dir else None, is_json(output_format))


def is_json(output_format: str) -> bool:
    return values.check("output_format", output_format, Literal["text", "json"]) == "json"
