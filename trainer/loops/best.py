"""The best evaluation so far, for `save_best` and early stopping."""

import math
from collections.abc import Callable

from ..checkpoints.format import Manifest
from ..config.experiment import Experiment
from ..core import console
from ..core.errors import unknown
from ..core.protocols import Record
from ..job.provenance import Provenance

_ROUNDING = 1e-3  # Other devices move a score by less than this share.


class Best:
    """Tracks the best score on the first evaluation set, and the evaluations since."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.is_wanted = experiment.save_best or bool(experiment.early_stopping_patience)
        self.record: Record | None = None
        """As a manifest stores it. It is replaced, not changed: a save may be reading it."""
        self._basis: Record = {}
        self._same_metric = True

    def resume(self, manifest: Manifest) -> None:
        measure = ("best_metric", "best_mode")
        self._same_metric = all(
            manifest.knobs.get(n) == getattr(self.experiment, n) for n in measure
        )
        self.record = manifest.best if self._same_metric or self.is_wanted else None

    def measure_with(self, provenance: Provenance, score: Callable[[int], Record | None]) -> None:
        """Checks that the stored best score can still be compared with new ones.

        If the data, the settings or the code have changed, `score` evaluates a saved step again.
        The record is kept only if the data is the same and that step's score has not moved.
        """
        self._basis = basis = {"data": provenance.data, "settings": provenance.settings}
        old = self.record
        if not old or old.get("settings") == provenance.settings:
            return
        row, expected = score(old["step"]), old["value"]
        if not row and "last" in old:
            row, expected = score(old["last"][0]), old["last"][1]
        is_same_data = self._same_metric and old.get("data") in (None, provenance.data)
        value = self._value(row) if row else math.nan
        # A record from an older version has no `data`, and is trusted if no step is left to score.
        holds = math.isclose(value, expected, rel_tol=_ROUNDING) if row else "data" not in old
        if is_same_data and holds:
            self.record = old | basis
            return
        console.say(f"The evaluation has changed since step {old['step']} was the best.")
        self.record = None
        if row:
            self.update(row)

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.experiment.early_stopping_patience
        return bool(patience and self.record and self.record["evaluations_since"] >= patience)

    def update(self, row: Record) -> bool:
        """Takes an evaluation's row. Returns whether its step should be saved as the best."""
        experiment, best, metric = self.experiment, self.record, self.experiment.best_metric
        value, sign = self._value(row), 1 if experiment.best_mode == "min" else -1
        facts = self._basis | {"last": [row["step"], value]}
        if math.isfinite(value) and (best is None or sign * value < sign * best["value"]):
            self.record = {"step": row["step"], "value": value, "evaluations_since": 0} | facts
            return experiment.save_best
        if best:
            self.record = best | facts | {"evaluations_since": best["evaluations_since"] + 1}
            if self.is_out_of_patience and row["step"] < experiment.num_train_steps:
                console.say(f"Stopping early: no better {metric} since step {best['step']}.")
        return False

    def show(self) -> None:
        if best := self.record:
            metric = self.experiment.best_metric
            console.say(f"Best {metric}: {best['value']:.4f} at step {best['step']}.")

    def _value(self, row: Record) -> float:
        metric = self.experiment.best_metric
        if metric not in row:
            raise unknown("best_metric", metric, row, f"Evaluation gives: {', '.join(row)}.")
        return math.nan if row[metric] is None else row[metric]
