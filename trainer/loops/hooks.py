"""The built-in hooks of training."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ..core import console, files
from ..core.hook import Hook
from ..core.protocols import Record
from ..distributed import processes
from ..job.passes import Pass
from ..job.summaries import Summaries
from .run import Run
from .sampler import answer_line

_HEADLINES = ("reward", "preference_accuracy", "accuracy")


class _BuiltIn(Hook):
    def __init__(self, run: Run) -> None:
        self._run = run


class ShowProgress(_BuiltIn):
    """Shows the newest step that is done, and so never waits for the devices."""

    def before_training(self, trainer: Any) -> None:
        self._stack, total = contextlib.ExitStack(), self._run.experiment.num_train_steps
        self._bar = self._stack.enter_context(
            console.Progress("train", total, "step", self._run.step)
        )
        self._update_status(None)

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        self._bar.advance()
        self._bar.show(status(self._run.meter.latest))
        self._update_status(self._run.meter.seconds_per_step)

    def close(self) -> None:
        self._stack.close()

    def _update_status(self, pace: float | None) -> None:
        """For `--mode=status`. `pace` is in seconds per step."""
        run, total = self._run, self._run.experiment.num_train_steps
        left = pace and pace * (total - run.step)
        run.job.progress = {
            "model": run.experiment.qualified_name(),
            "step": run.step,
            "num_train_steps": total,
            "seconds_left": left,
        }


class KeepBest(_BuiltIn):
    """Evaluates before the step is saved, since its checkpoint has to record the score."""

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        run = self._run
        if run.is_due(run.experiment.eval_interval_steps):
            run.meter.drain()
            run.must_save |= run.best.update(run.run_passes(run.evaluations)[0])


class WriteSummaries(_BuiltIn):
    """Logs a step's metrics to metrics.jsonl and TensorBoard."""

    runs_after_a_failure = True

    def before_training(self, trainer: Any) -> None:
        self._summaries = Summaries(
            self._run.job.summaries / "train", self._run.experiment.trackers, self._run.step + 1
        )
        self._config_text = self._run.config_text

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        if self._run.is_due(self._run.experiment.summary_interval_steps):
            self._summaries.append(dict(metrics))
            if self._config_text:
                self._summaries.text("config", self._config_text, step)
                self._config_text = ""


class WriteRollouts(_BuiltIn):
    """Writes a step's answers and their rewards, for people to read."""

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        run = self._run
        is_due = run.is_due(run.experiment.summary_interval_steps)
        if is_due and run.rollouts and processes.is_leader():
            with files.atomic_writer(run.job.folder / f"rollouts/rollouts_{step}.jsonl") as file:
                file.writelines(map(answer_line, run.rollouts.answers))


class SaveCheckpoints(_BuiltIn):
    """Saves at intervals, at the end, and when asked to."""

    runs_after_a_failure = True

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        run = self._run
        run.checkpointer.check()
        if run.must_save or run.is_stopping or run.is_due(run.experiment.save_interval_steps):
            run.meter.drain()
            run.save()


class RunPasses(_BuiltIn):
    """Evaluates or decodes at intervals, after the step is saved."""

    def __init__(self, run: Run, passes: list[Pass], interval: int) -> None:
        super().__init__(run)
        self._passes, self._interval = passes, interval

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        run = self._run
        if run.is_due(self._interval) and (run.is_finished or not run.is_stopping):
            run.meter.drain()
            run.run_passes(self._passes)


def status(row: Record) -> str:
    parts = [f"loss {row['loss']:.4f}", f"{row['tokens_per_second']:,.0f} tokens/s"]
    parts += [f"{name} {row[name]:.3f}" for name in _HEADLINES if name in row]
    parts += [f"epoch {row['epoch']:.2f}"] if "epoch" in row else []
    parts += [f"MFU {row['mfu']:.1%}"] if "mfu" in row else []
    parts += [f"{row['skipped_steps']} non-finite steps skipped"] if row["skipped_steps"] else []
    return "  ".join(parts)
