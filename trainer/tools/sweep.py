"""The `sweep` mode: trains an experiment at each point of a search, in a job folder of its own."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..checkpoints.format import StorageError
from ..config.experiment import Experiment
from ..core import console, files
from ..core.errors import Preempted, RunError, UserError, unknown
from ..core.hook import Hook
from ..core.protocols import Record
from ..distributed import processes
from ..job.folder import Job, Launch
from ..job.history import read_rows
from ..job.passes import comparable_evaluations
from ..job.resolve import as_stored
from ..job.session import split_datasets
from ..loops.train import train_and_evaluate
from .search import Space

_TRIALS_BEFORE_PRUNING = 2


class _Pruned(Exception):
    pass


class _Pruner(Hook):
    def __init__(self, dataset: str | None, consider: Callable[[Record], None]) -> None:
        self._dataset, self._consider = dataset, consider

    def before_training(self, trainer: Any) -> None:
        self._trainer = trainer

    def after_evaluation(self, step: int, dataset: str, metrics: Mapping[str, Any]) -> None:
        if dataset == self._dataset and not self._trainer.is_finished:
            self._consider(dict(metrics))


class Sweep:
    """`sweep.json` holds each trial's `knobs`, its `state` and, once it has ended, its `value`."""

    def __init__(self, experiment: Experiment, launch: Launch, prune: bool) -> None:
        self._experiment, self._launch, self._prunes = experiment, launch, prune
        self._path = launch.job.folder / "sweep.json"
        # Only this file says which folder has which knobs, so there is a copy.
        self._copy = launch.job.status / "sweep.json"
        self._sign = 1 if experiment.best_mode == "min" else -1
        evaluation = split_datasets(experiment)[1]
        self._dataset = evaluation[0].name if evaluation else None
        if prune and not evaluation:
            raise UserError("--prune needs an evaluation set.")
        fixed = {name: getattr(experiment, name) for name in experiment.overridden() - {"mesh"}}
        if fixed.get("prompts"):  # Setting these clears the other, which is no choice of its own.
            fixed.pop("decode_files", None)
        self._fixed = as_stored({"model": experiment.qualified_name(), **fixed})

    def run(self, given: Mapping[str, Any], num_trials: int | None) -> list[Record]:
        """Returns the trials, the best first. Without `num_trials` it tries the whole grid."""
        space, job = Space(self._experiment, given), self._launch.job
        grid = [] if num_trials else space.grid()
        with contextlib.ExitStack() as stack:
            processes.on_leader(lambda: stack.enter_context(job.claimed()))
            self._load()
            for point in grid:
                if all(trial["knobs"] != point for trial in self._trials):
                    self._add(point)
            # A finished trial only checks that its stored evaluation still holds.
            for trial in sorted(self._trials, key=lambda trial: trial["state"] != "done"):
                with console.muted() if trial["state"] == "done" else contextlib.nullcontext():
                    if trial["state"] != "pruned":
                        self._try(trial)
            while len(self._trials) < (num_trials or 0):
                tried = [(t["knobs"], self._cost(t, None)) for t in self._trials]
                self._try(self._add(space.suggest(tried, self._experiment.seed)))
        ranked = sorted(self._trials, key=lambda trial: self._cost(trial, math.inf))
        self._show(ranked)
        if ranked[0]["state"] != "done":
            raise UserError(f"No trial finished. The first said: {self._trials[0].get('error')}")
        return ranked

    def _try(self, trial: Record) -> None:
        experiment, job = self._experiment.with_knobs(**trial["knobs"]), self._job(trial)
        console.say(f"\n{trial['name']}: {trial['knobs']}")
        self._save()
        launch = dataclasses.replace(
            self._launch,
            job=job,
            started_at=time.time(),
            eval_on_test=bool(self._dataset),
            hooks=[_Pruner(self._dataset, functools.partial(self._consider_pruning, trial))],
        )
        trial.pop("error", None)
        best_step = None
        try:
            best_step = train_and_evaluate(experiment, launch).get("best_step")
            trial["state"] = "done"
        except _Pruned:
            trial["state"] = "pruned"
            processes.on_leader(lambda: job.mark_training(finished=True))
        except Preempted, StorageError:  # Neither says anything about the trial.
            raise
        except RunError as error:
            trial |= {"state": "failed", "error": str(error)}
        curve = self._curve(trial)
        trial["step"] = best_step if best_step in curve else max(curve, default=0)
        trial["value"] = curve.get(trial["step"])
        self._save()
        jax.clear_caches()

    def _consider_pruning(self, trial: Record, row: Record) -> None:
        """Stops a trial that is worse than the median of the finished ones at the same step. One
        that had finished is only redoing the steps of a damaged checkpoint."""
        value, may_prune = self._value(row), self._prunes and trial["state"] != "done"
        curves = [self._curve(t) for t in self._trials if may_prune and t["state"] == "done"]
        costs = [self._sign * v for c in curves if (v := c.get(row["step"])) is not None]
        is_worse = value is None or not self._sign * value <= statistics.median(costs or [0])
        if len(costs) >= _TRIALS_BEFORE_PRUNING and is_worse:
            raise _Pruned

    def _curve(self, trial: Record) -> dict[int, float | None]:
        job, dataset = self._job(trial), self._dataset
        rows = processes.on_leader(
            lambda: (
                comparable_evaluations(job, dataset)
                if dataset
                else read_rows(job.summaries / "train")
            )
        )
        return {row["step"]: self._value(row) for row in rows}

    def _value(self, row: Record) -> float | None:
        if self._experiment.best_metric not in row:
            raise unknown("best_metric", self._experiment.best_metric, row)
        return row[self._experiment.best_metric]

    def _cost(self, trial: Record, otherwise: Any) -> Any:
        has_result = trial["state"] == "done" and trial["value"] is not None
        return self._sign * trial["value"] if has_result else otherwise

    def _job(self, trial: Record) -> Job:
        return Job(self._launch.job.folder / trial["name"])

    def _add(self, point: Record) -> Record:
        trial = {"name": f"trial_{len(self._trials):03d}", "knobs": point, "state": "waiting"}
        self._trials.append(trial)
        return trial

    def _load(self) -> None:
        stored = processes.on_leader(self._read)
        self._trials: list[Record] = stored["trials"]
        if (
            any(trial["state"] != "failed" for trial in self._trials)
            and stored["fixed"] != self._fixed
        ):
            raise UserError(
                f"The sweep in {self._path.parent} ran with {stored['fixed']}, not {self._fixed}. "
                "Use another --job_log_dir."
            )

    def _read(self) -> Record:
        if stored := files.read_checked_json(self._path):
            return stored
        if stored := files.read_checked_json(self._copy):
            console.say(f"{self._path} is missing or altered, so its copy is used.")
            return stored
        if files.matching(self._path.parent, "trial_*"):
            raise UserError(
                f"{self._path} is missing or altered, so the knobs of the trials beside it are "
                "unknown. Use another --job_log_dir."
            )
        return {"trials": []}

    def _save(self) -> None:
        content = {"fixed": self._fixed, "trials": self._trials}

        def write() -> None:
            files.write_checked_json(self._copy, content)
            files.write_checked_json(self._path, content)

        processes.on_leader(write)

    def _show(self, ranked: list[Record]) -> None:
        knobs = list(dict.fromkeys(name for trial in ranked for name in trial["knobs"]))
        for trial in ranked:
            if "error" in trial:
                console.say(f"{trial['name']} failed: {trial['error']}")
        rows = [
            [t["name"], t["value"], t["state"], t["step"], *map(t["knobs"].get, knobs)]
            for t in ranked
        ]
        console.result(
            console.table([["trial", self._experiment.best_metric, "state", "step", *knobs], *rows])
        )
