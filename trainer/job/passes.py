"""A pass of one set of weights over one dataset, done once: what evaluation and decoding share."""

import abc
import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from ..backends.sharding import replicate_to_local_data
from ..core import console, files, locks, threads
from ..core.errors import UserError
from ..core.protocols import Dataset, Record, Tree
from ..data.io.cache import content_digest
from ..distributed import processes
from ..tasks.steps import Forward, forward_step
from .folder import Job, Launch
from .history import read_rows
from .provenance import Provenance, are_unchanged
from .session import Session, Weights
from .summaries import Summaries
from .writer import ResumableWriter


class Pass(abc.ABC):
    """Each result has one writer at a time, and a receipt that says what it came from."""

    kind: str
    """Names the summaries, as in `eval_test_<dataset>`."""
    output_name: str
    """Names the per-example output, as in `eval_out/<dataset>/eval_out_<step>_shard_0.jsonl`."""
    uses_engine = False

    def __init__(self, session: Session, launch: Launch, dataset: Any, content: Any) -> None:
        """`content` changes whenever the data does."""
        self.session, self.dataset, job = session, dataset.name, launch.job
        self.provenance = Provenance(session, dataset, content)
        self._recomputes = launch.recompute
        self._summaries_folder = job.summaries / f"{self.kind}_test_{dataset.name}"
        self.summaries = Summaries(self._summaries_folder, session.experiment.trackers)
        self.outputs = job.folder / self.output_name / dataset.name
        self._receipts = job.status / f"{self.kind}_{dataset.name}"
        self._step: Any = None

    @abc.abstractmethod
    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        """Writes the per-example output and returns the metrics. All processes must call
        `check_stop` equally often."""

    def run(
        self,
        weights: Weights,
        check_stop: Callable[[], None] = lambda: None,
        replaces_a_rival: bool = True,
    ) -> Record:
        """Computes the result, unless it is stored. It waits for another process that is at the
        same output, and replaces what that wrote only if `replaces_a_rival`. `check_stop` raises
        if a signal has come."""
        with contextlib.ExitStack() as stack:
            waited = processes.on_leader(lambda: stack.enter_context(self._locked(weights.step)))
            if row := self.stored_result(weights.step, weights.id):
                self.show_stored(row)
                return row
            if waited and not replaces_a_rival:
                processes.on_leader(lambda: self._refuse_to_replace(weights))
            receipt = self._receipts / f"{weights.step}.json"
            processes.on_leader(lambda: self._remove_misnumbered_row(weights.step))
            processes.on_leader(lambda: receipt.unlink(missing_ok=True))
            started = time.monotonic()
            row = {"step": weights.step, **self.compute(weights, check_stop)}
            seconds = time.monotonic() - started
            self.summaries.replace(row)
            processes.exchange("main")
            if processes.is_leader():
                facts = {"metrics": json.loads(files.json_line(row)), "seconds": seconds}
                files.write_checked_json(receipt, self._receipt(weights) | facts)
            self.show(row)
            return row

    def stored_result(self, step: int, weights_id: str) -> Record | None:
        """The metrics, if all that decides them is the same and the output is as it was written."""

        def look() -> Record | None:
            receipt = self._read_receipt(step)
            if self._recomputes or receipt.get("stamp") != self._stamp(weights_id):
                return None
            if not are_unchanged(receipt["later_modules"]) or receipt["outputs"] != self._sums(
                step
            ):
                return None
            row = receipt["metrics"]
            return row if row in read_rows(self._summaries_folder) else None

        return processes.on_leader(look)

    def draft(self, path: epath.Path, weights_id: str, *more: Any) -> ResumableWriter:
        stamp = files.digest(weights_id, self.provenance.settings, more)
        return ResumableWriter(path, stamp, self.session.runtime, afresh=self._recomputes)

    def forward(
        self,
        dataset: Dataset,
        apply: Forward,
        state: Tree,
        check_stop: Callable[[], None],
        start: int = 0,
    ) -> Iterator[Any]:
        """For each batch from row `start` on: its metrics, its per-row outputs and its labels."""
        session, backend = self.session, self.session.backend
        batches, microbatches = session.feed(dataset, start)
        if self._step is None:
            self._step = backend.compile(
                functools.partial(forward_step, apply, backend, microbatches)
            )
        counts = dataset.num_batches(), "batch", start // dataset.batch_size
        with (
            contextlib.closing(batches),
            console.Progress(f"{self.kind} {self.dataset}", *counts) as bar,
        ):
            started = ((self._step(state, batch), labels) for batch, labels in batches)
            for results, labels in threads.one_ahead(started):
                yield *replicate_to_local_data(results), labels
                bar.advance()
                check_stop()

    def show_stored(self, row: Record) -> None:
        console.say(
            f"{self.kind} {self.dataset}, step {row['step']}: reusing the stored result, since "
            "nothing has changed. --recompute does the work again."
        )
        self.show(row)

    def show(self, row: Record) -> None:
        metrics = {
            name: value for name, value in row.items() if name != "step" and value is not None
        }
        console.say(
            f"{self.kind} {self.dataset}, step {row['step']}:  {console.format_metrics(metrics)}"
        )

    def output_path(self, step: int, shard: int) -> epath.Path:
        return self.outputs / f"{self.output_name}_{step}_shard_{shard}.jsonl"

    def outputs_of(self, step: int) -> list[epath.Path]:
        return files.matching(self.outputs, f"{self.output_name}_{step}_shard_*.jsonl")

    def drop_other_shards(self, step: int, shards: Iterable[int]) -> None:
        """An earlier run on more processes may have left some."""
        if processes.is_leader():
            for path in set(self.outputs_of(step)) - {self.output_path(step, n) for n in shards}:
                path.unlink()

    @contextlib.contextmanager
    def _locked(self, step: int) -> Iterator[bool]:
        """Tells whether it had to wait."""
        waited = False

        def wait() -> None:
            nonlocal waited
            if not waited:
                console.say(
                    f"Waiting for another process that writes step {step} in {self.outputs}"
                )
            waited = True

        with locks.locked(self._receipts / f"{step}.lock", wait):
            yield waited

    def _refuse_to_replace(self, weights: Weights) -> None:
        if self._read_receipt(weights.step).get("stamp") not in (None, self._stamp(weights.id)):
            raise UserError(
                f"Another process has just written step {weights.step} in {self.outputs}, from "
                "other inputs or settings. Give this run its own --job_log_dir, with "
                "--restore_checkpoint_dir, or run it again to replace that."
            )

    def _remove_misnumbered_row(self, step: int) -> None:
        """If damage has changed a row's step, the new row would not replace it."""
        stored = self._read_receipt(step).get("metrics")
        if not stored or stored in (rows := read_rows(self._summaries_folder)):
            return
        for row in rows:
            is_alike = row | {"step": step} == stored
            if is_alike and row != self._read_receipt(row["step"]).get("metrics"):
                self.summaries.remove(row)

    def _stamp(self, weights_id: str) -> str:
        return files.digest(weights_id, self.provenance.settings, self.provenance.devices)

    def _receipt(self, weights: Weights) -> Record:
        return {
            "stamp": self._stamp(weights.id),
            "settings": self.provenance.settings,
            "later_modules": self.provenance.later_modules(),
            "outputs": self._sums(weights.step),
        }

    def _read_receipt(self, step: int) -> Record:
        return files.read_checked_json(self._receipts / f"{step}.json")

    def _sums(self, step: int) -> dict[str, str]:
        paths = (path for path in self.outputs_of(step) if path.exists())
        return {path.name: content_digest(path, self.session.runtime) for path in paths}


def comparable_evaluations(job: Job, dataset: str) -> list[Record]:
    """A dataset's rows of metrics that were computed as the last one was."""
    rows = read_rows(job.summaries / f"eval_test_{dataset}")
    folder = job.status / f"eval_{dataset}"
    receipts = [files.read_checked_json(folder / f"{row['step']}.json") for row in rows]
    return [
        receipt.get("metrics", row)  # A receipt has a checksum, and a row has none.
        for row, receipt in zip(rows, receipts, strict=True)
        if receipt.get("settings") == receipts[-1].get("settings")
    ]
