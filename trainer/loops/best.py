"""The best evaluation so far, for `save_best` and early stopping."""

import math

from ..checkpoints.format import Manifest
from ..core import console
from ..core.contracts import Record
from ..core.errors import unknown
from .experiment import Experiment


class Best:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.is_wanted = experiment.save_best or bool(experiment.early_stopping_patience)
        self.record: Record | None = None
        """As a manifest stores it. It is replaced, not changed: a save may be reading it."""

    def resume(self, manifest: Manifest) -> None:
        measure = ("best_metric", "best_mode")
        if all(manifest.knobs.get(name) == getattr(self._experiment, name) for name in measure):
            self.record = manifest.best

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._experiment.early_stopping_patience
        return bool(patience and self.record and self.record["evaluations_since"] >= patience)

    def update(self, row: Record) -> bool:
        """Takes an evaluation's row. Returns whether its step should be saved as the best."""
        experiment, best, metric = self._experiment, self.record, self._experiment.best_metric
        if metric not in row:
            raise unknown("best_metric", metric, row, f"Evaluation gives: {', '.join(row)}.")
        value, sign = row[metric], 1 if experiment.best_mode == "min" else -1
        if math.isfinite(value) and (best is None or sign * value < sign * best["value"]):
            self.record = {"step": row["step"], "value": value, "evaluations_since": 0}
            return experiment.save_best
        if best:
            self.record = best | {"evaluations_since": best["evaluations_since"] + 1}
            if self.is_out_of_patience and row["step"] < experiment.num_train_steps:
                console.say(f"Stopping early: no better {metric} since step {best['step']}.")
        return False

    def show(self) -> None:
        if best := self.record:
            metric = self._experiment.best_metric
            console.say(f"Best {metric}: {best['value']:.4f} at step {best['step']}.")
