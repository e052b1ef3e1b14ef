"""Hooks that send a run's metrics to Weights & Biases or MLflow.

Each client has a process of its own, so one that hangs, crashes or is slow cannot touch training.
"""

import contextlib
import importlib.util
import pathlib
import queue
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from ..core import console, files
from ..core.errors import UserError
from ..core.hook import Hook
from ..distributed import processes

_CLIENT = pathlib.Path(__file__).with_name("tracker_client.py")
_MAX_ROWS_WAITING = 100_000


def tracker_hooks(names: Sequence[str]) -> list[Hook]:
    """TensorBoard needs no hook: its events are written with the summaries."""
    others = [name for name in dict.fromkeys(names) if name != "tensorboard"]
    for name in others:
        if not importlib.util.find_spec(name):
            raise UserError(
                f"trackers names {name}, which needs meshloop's '{name}' extra: pip install "
                f"'.[{name}]'."
            )
    return [Tracker(name) for name in others if processes.is_leader()]


class Tracker(Hook):
    """Sends what the summaries get. All launches of a job share one run."""

    runs_after_a_failure = True

    def __init__(self, name: str) -> None:
        self._name, self._has_complained = name, False
        self._rows: queue.Queue[dict[str, Any]] = queue.Queue(_MAX_ROWS_WAITING)

    def before_training(self, trainer: Any) -> None:
        self._run, job = trainer, trainer.job
        path = job.status / f"{self._name}.json"
        known = files.read_json(path)
        files.write_json(path, run_id := known or uuid.uuid4().hex)
        local = files.is_remote(job.folder) and pathlib.Path.cwd()
        self._log = pathlib.Path(local or job.status) / f"{self._name}.log"
        with self._log.open("ab") as log:
            # In a session of its own, it outlives a Ctrl-C for long enough to send the last rows.
            self._process = subprocess.Popen(
                [sys.executable, "-P", _CLIENT, self._name],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        knobs = trainer.experiment.knob_values() | {"model": trainer.experiment.qualified_name()}
        self._send(
            {
                "id": run_id,
                "name": job.folder.name,
                "folder": str(local or job.folder),
                "knobs": knobs,
            }
        )
        threading.Thread(target=self._write, name=self._name, daemon=True).start()

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> None:
        if self._run.is_due(self._run.experiment.summary_interval_steps):
            self._send_row("train", step, metrics)

    def after_evaluation(self, step: int, dataset: str, metrics: Mapping[str, Any]) -> None:
        self._send_row(f"eval_{dataset}", step, metrics)

    def close(self) -> None:
        unfinished = "stopped" if self._run.is_stopping else "failed"
        self._send({"outcome": "finished" if self._run.is_finished else unfinished})
        self._rows.shutdown()
        try:
            self._process.wait(self._run.launch.runtime.tracker_seconds)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            self._complain("did not take all the metrics within --runtime.tracker_seconds")
        self._check()

    def _send_row(self, prefix: str, step: int, metrics: Mapping[str, Any]) -> None:
        self._send(
            {"step": step}
            | {f"{prefix}/{name}": x for name, x in metrics.items() if name != "step"}
        )
        self._check()

    def _send(self, message: dict[str, Any]) -> None:
        try:
            self._rows.put_nowait(message)
        except queue.Full:
            self._complain("is too far behind, so it misses some metrics")

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, queue.ShutDown), self._process.stdin as pipe:
            while True:
                pipe.write(files.json_line(self._rows.get()))
                pipe.flush()

    def _check(self) -> None:
        if self._process.poll():
            self._complain("has failed")

    def _complain(self, what: str) -> None:
        if not self._has_complained:
            console.say(
                f"The tracker {self._name} {what}; see {self._log}. The job's summaries are whole."
            )
        self._has_complained = True
