"""A pass of one set of weights over one dataset, done once: what evaluation and decoding share."""

import abc
import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from ..backends import processes
from ..backends.sharding import replicate_to_local_data
from ..core import console, files, threads
from ..core.contracts import Dataset, Record, Tree
from ..tasks.steps import Forward, forward_step
from .job import Job
from .session import Session, Weights
from .summaries import Summaries, read_rows


class Pass(abc.ABC):
    kind: str
    """Names the summaries, as in `eval_test_<dataset>`."""
    output_name: str
    """Names the per-example output, as in `eval_out/<dataset>/eval_out_<step>_shard_0.jsonl`."""

    def __init__(self, session: Session, job: Job, dataset: str, settings: object) -> None:
        """A change in `settings` makes earlier results stale."""
        self.session, self.dataset = session, dataset
        self._settings = files.digest(settings, session.experiment.use_ema)
        self._summaries_folder = job.summaries / f"{self.kind}_test_{dataset}"
        self.summaries = Summaries(self._summaries_folder)
        self.outputs = job.folder / self.output_name / dataset
        self._receipts = job.status / f"{self.kind}_{dataset}"
        self._step: Any = None

    @abc.abstractmethod
    def compute(self, weights: Weights) -> Record:
        """Writes the per-example output and returns the metrics."""

    def run(self, weights: Weights) -> Record:
        receipt = self._receipts / f"{weights.step}.json"
        processes.on_leader(lambda: receipt.unlink(missing_ok=True))
        started = time.monotonic()
        row = {"step": weights.step, **self.compute(weights)}
        seconds = time.monotonic() - started
        self.summaries.replace(row)
        processes.exchange("main")
        if processes.is_leader():
            outputs = [path.name for path in self.outputs_of(weights.step)]
            files.write_json(
                receipt, {"stamp": self.stamp(weights.id), "outputs": outputs, "seconds": seconds}
            )
        self.show(row)
        return row

    def forward(
        self, dataset: Dataset, apply: Forward, state: Tree, start: int = 0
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
                session.check_stop()

    def earlier_result(self, step: int, weights_id: str) -> Record | None:
        """The metrics, if these weights have been through this data with these settings."""

        def look() -> Record | None:
            receipt = files.read_json(self._receipts / f"{step}.json") or {}
            if receipt.get("stamp") != self.stamp(weights_id):
                return None
            if not all((self.outputs / name).exists() for name in receipt["outputs"]):
                return None
            return next(
                (row for row in read_rows(self._summaries_folder) if row["step"] == step), None
            )

        return processes.on_leader(look)

    def show(self, row: Record) -> None:
        metrics = {
            name: value for name, value in row.items() if name != "step" and value is not None
        }
        console.say(
            f"{self.kind} {self.dataset}, step {row['step']}:  {console.format_metrics(metrics)}"
        )

    def stamp(self, weights_id: str) -> str:
        return files.digest(weights_id, self._settings)

    def output_path(self, step: int, shard: int) -> epath.Path:
        return self.outputs / f"{self.output_name}_{step}_shard_{shard}.jsonl"

    def outputs_of(self, step: int) -> list[epath.Path]:
        return sorted(self.outputs.glob(f"{self.output_name}_{step}_shard_*.jsonl"))

    def drop_other_shards(self, step: int, shards: Iterable[int]) -> None:
        """An earlier run on more processes may have left some."""
        if processes.is_leader():
            for path in set(self.outputs_of(step)) - {self.output_path(step, n) for n in shards}:
                path.unlink()


def prepared(session: Session, dataset: Dataset) -> list[Any]:
    """Prepares the dataset, and returns what a pass over it depends on."""
    content = dataset.prepare(session.runtime)
    fields = vars(dataset).items()
    plain = {k: v for k, v in fields if isinstance(v, int | float | str) and k[0] != "_"}
    return [content, plain, repr(session.task.model)]
