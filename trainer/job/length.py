"""How long a run is, in steps or in epochs."""

import math
from fractions import Fraction
from typing import Any

from ..checkpoints.format import Manifest
from ..config.experiment import Experiment
from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..core.protocols import Dataset, Record

_KNOBS = ("num_epochs", "num_train_steps")


def epochs_of(experiment: Experiment) -> float | None:
    """Of the two knobs, the one that was set last holds: by this command, by an earlier one of
    the job, or by the nearest class."""
    own = experiment.overridden()
    if experiment.num_epochs is None:
        return None
    if own.issuperset(_KNOBS):
        raise UserError("num_epochs and num_train_steps are both set. Leave one out.")
    if "num_train_steps" in own:
        return None
    if experiment.num_epochs != type(experiment).num_epochs or "num_epochs" in own:
        return experiment.num_epochs
    owner = next(base for base in type(experiment).__mro__ if vars(base).keys() & _KNOBS)
    if vars(owner).keys() >= set(_KNOBS):
        raise UserError(
            f"{owner.__name__} sets both num_epochs and num_train_steps. Leave one out."
        )
    return experiment.num_epochs if "num_epochs" in vars(owner) else None


def rows_in(epochs: float, dataset: Dataset) -> int:
    if dataset.is_mixture():
        raise UserError(
            "num_epochs contradicts the weights in train_files, under which each part repeats at "
            "its own rate. Make train_files a list, or set num_train_steps."
        )
    if not (rows := dataset.rows_per_epoch()):
        raise UserError(
            f"{type(dataset).__name__} does not tell its rows_per_epoch(), so it has no epochs. "
            "Set num_train_steps."
        )
    return math.ceil(Fraction(str(epochs)) * rows)


def steps_until(stop: int, dataset: Dataset, step: int = 0, position: int = 0) -> int:
    return step + cdiv(max(stop - position, 0), dataset.batch_size)


def rewrites_the_mixture(experiment: Experiment, manifest: Manifest) -> bool:
    """Whether the part of `mixture_schedule` that lies before the checkpoint has changed."""

    def past(knobs: Record) -> dict[int, Any]:
        changes = (knobs.get("mixture_schedule") or {}).items()
        rows = {int(step) * knobs["batch_size"]: x for step, x in changes}
        return {row: weights for row, weights in rows.items() if row < manifest.data_position}

    return past(experiment.knob_values()) != past(manifest.knobs)
