"""The modes as Python functions. The command line calls these too."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Literal

from .reports import is_json
from .start import Folder, Model, begin
from .trainer.config import values
from .trainer.config.experiment import Experiment
from .trainer.core.errors import UserError
from .trainer.core.protocols import Record
from .trainer.job.folder import Job
from .trainer.job.memory import explained_exhaustion
from .trainer.loops import decode as decoding
from .trainer.loops import evaluate as evaluation
from .trainer.loops import follow, train
from .trainer.loops.infer import inferences
from .trainer.tools import export as exporting
from .trainer.tools import inspection
from .trainer.tools import preview as previewing
from .trainer.tools import verify as verifying
from .trainer.tools.sweep import Sweep

_TRAIN_FLAGS = (
    "eval_on_test",
    "decode_during_train",
    "checkpoint_todelete_subdir",
    "allow_config_change",
)


_PASS_FLAGS = ("recompute",)


@explained_exhaustion()
def train_and_evaluate(model: Model, job_log_dir: Folder = None, **flags: Any) -> Record:
    """Trains, or resumes. Returns the last step's metrics."""
    return train.train_and_evaluate(*begin(model, job_log_dir, flags, _TRAIN_FLAGS))


@explained_exhaustion()
def evaluate(model: Model, job_log_dir: Folder = None, **flags: Any) -> dict[str, list[Record]]:
    """Evaluates every kept checkpoint. Returns each dataset's metrics, a row for each step."""
    return follow.run_passes(
        *begin(model, job_log_dir, flags, _PASS_FLAGS), "eval", evaluation.evaluations, once=False
    )


@explained_exhaustion()
def decode(
    model: Model, job_log_dir: Folder = None, *, once: bool = False, **flags: Any
) -> dict[str, list[Record]]:
    """Decodes with every kept checkpoint or, with `once`, the best or the newest."""
    return follow.run_passes(
        *begin(model, job_log_dir, flags, _PASS_FLAGS), "decode", decoding.decodings, once
    )


def export(
    model: Model,
    job_log_dir: Folder = None,
    *,
    output_dir: Folder = None,
    export_adapter: bool = False,
    export_dtype: str = "float32",
    **flags: Any,
) -> None:
    """Writes the named step, the best or the newest as a Hugging Face folder."""
    if not output_dir:
        raise UserError("Export needs --output_dir.")
    values.check("export_dtype", export_dtype, values.FloatName)
    exporting.export(
        *begin(model, job_log_dir, flags), os.fspath(output_dir), export_adapter, export_dtype
    )


@explained_exhaustion()
def infer(
    model: Model,
    job_log_dir: Folder = None,
    *,
    method: str | None = None,
    output_format: str = "jsonl",
    **flags: Any,
) -> dict[str, list[Record]]:
    """Writes what a model's method gives for each example of the evaluation sets."""
    values.check("output_format", output_format, Literal["jsonl", "parquet"])
    passes = functools.partial(inferences, method=method, suffix=output_format)
    return follow.run_passes(
        *begin(model, job_log_dir, flags, _PASS_FLAGS), "eval", passes, once=True
    )


@explained_exhaustion()
def sweep(
    model: Model,
    job_log_dir: Folder = None,
    *,
    space: Mapping[str, Any],
    num_trials: int | None = None,
    prune: bool = False,
    **flags: Any,
) -> list[Record]:
    """Trains at each point of a grid or, with `num_trials`, where Optuna suggests. Returns the
    trials, the best first."""
    values.check("num_trials", num_trials, values.Count | None)
    experiment, launch = begin(model, job_log_dir, flags)
    if not job_log_dir:
        launch = dataclasses.replace(launch, job=Job(f"{launch.job.folder}.sweep"))
    return Sweep(experiment, launch, prune).run(space, num_trials)


def verify(model: Model | None, job_log_dir: Folder = None, **flags: Any) -> list[str]:
    """Checks an experiment, a job's checkpoints, or both. Raises if a check fails."""
    experiment, launch = begin(model or Experiment, job_log_dir, flags)
    return verifying.verify(experiment if model else None, launch, bool(job_log_dir))


def preview(
    model: Model, job_log_dir: Folder = None, *, output_format: str = "text", **flags: Any
) -> Record:
    """Prints and returns each dataset's size, and its first rows as the model gets them."""
    return previewing.preview(*begin(model, job_log_dir, flags), is_json(output_format))


def inspect(
    model: Model,
    job_log_dir: Folder = None,
    *,
    accelerator: str | None = None,
    num_devices: int | None = None,
    compile: bool = False,
    output_format: str = "text",
    **flags: Any,
) -> Record:
    """Prints what the experiment needs on its mesh, which need not exist. Returns the figures."""
    values.check("num_devices", num_devices, values.Count | None)
    as_json = is_json(output_format)
    return inspection.inspect(
        *begin(model, job_log_dir, flags),
        accelerator,
        num_devices,
        compile,
        as_json,
    )
