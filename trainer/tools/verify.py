"""The `verify` mode: checks an author's experiment, and a job's checkpoints."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from ..checkpoints.format import Damaged
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..core import console
from ..core.errors import RunError, UserError
from ..job.finder import CheckpointFinder
from ..job.folder import Launch
from ..job.resolve import resolve
from .checks import ROWS, STEPS, Checks, NotApplicable


def verify(experiment: Experiment | None, launch: Launch, needs_checkpoints: bool) -> list[str]:
    """Returns the names of the checks that passed, and raises if one failed."""
    passed, failed = list[str](), list[str]()

    def run(name: str, check: Callable[[], str | None]) -> None:
        try:
            with console.muted():
                complaint = check()
        except NotApplicable as reason:
            console.result(f"skipped  {name}: {reason}.")
            return
        except RunError as error:
            complaint = str(error)
        (failed if complaint else passed).append(name)
        console.result(
            f"FAILED   {name}\n         {complaint}" if complaint else f"ok       {name}"
        )

    finder, intact = CheckpointFinder(launch), []

    def is_intact(step: int) -> None:
        try:
            checkpoint = finder.open(step)
            checkpoint.read_through()
            intact.append(checkpoint)
        except Damaged:
            if step in finder.steps():
                raise
            raise NotApplicable("the trainer has just pruned it") from None

    if needs_checkpoints and not finder.steps():
        raise finder.missing([])
    for step in finder.steps():
        run(f"checkpoint {step} matches its checksums", lambda step=step: is_intact(step))  # type: ignore[misc]
    if experiment:
        experiment = _shrunk(experiment, intact[-1] if intact else None)
        checks = Checks(experiment, dataclasses.replace(launch, restore_checkpoint_dir=None))
        for name, check in checks.all().items():
            run(name, check)
    if failed:
        raise RunError(f"Checks that failed: {'; '.join(failed)}.")
    return passed


def _shrunk(experiment: Experiment, checkpoint: Checkpoint | None) -> Experiment:
    """The experiment with a few steps of a few rows, in float32, so that rounding hides nothing."""
    if jax.device_count() % 2:
        raise UserError("verify needs an even number of devices. Set JAX_NUM_CPU_DEVICES=4.")
    if checkpoint:
        experiment = resolve(experiment, checkpoint, training=False)
    if not experiment.datasets():
        raise UserError(f"{experiment.qualified_name()} has no data to be checked on.")
    knobs: dict[str, Any] = {
        "batch_size": max(ROWS, 2 * jax.device_count()),
        "microbatches": 1,
        "dtype": "float32",
    }
    knobs |= {"num_train_steps": STEPS, "save_interval_steps": STEPS // 2, "save_max_to_keep": None}
    knobs |= {"mesh": {"data": -1, "fsdp": 2}, "dcn_mesh": None}
    knobs |= {"matmul_precision": "default", "frozen_dtype": "auto"}
    knobs |= {"save_best": False, "early_stopping_patience": None}
    return experiment.with_knobs(
        **{name: knobs[name] for name in knobs.keys() & experiment.knobs()}
    )
