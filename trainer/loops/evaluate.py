"""Scores one evaluation set."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..core import console, files
from ..core.contracts import Batch, Dataset, Record, means
from ..core.errors import UserError
from ..tasks.steps import eval_step
from .job import Job
from .passes import Pass
from .session import Session, Weights


class Evaluation(Pass):
    kind, output_name = "eval", "eval_out"

    def __init__(self, session: Session, job: Job, dataset: Dataset) -> None:
        content = dataset.prepare(session.runtime)
        plain = {
            k: v
            for k, v in vars(dataset).items()
            if isinstance(v, int | float | str) and k[0] != "_"
        }
        super().__init__(session, job, dataset.name, [content, plain, repr(session.task.model)])
        self._data, self._step = dataset, None

    def compute(self, weights: Weights) -> Record:
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

        def outputs() -> Iterator[Batch]:
            for metrics, per_row in self._results(weights):
                for name, pair in metrics.items():
                    totals[name] += pair
                yield per_row

        stream = outputs()
        further, records = self._data.report(stream)
        collections.deque(stream, maxlen=0)
        if not totals["loss"][1]:
            raise UserError(f"The dataset {self.dataset} has nothing to score.")

        shard, shards = jax.process_index(), jax.process_count()
        own = itertools.islice(records, shard, None, shards)
        first = list(itertools.islice(own, 1))
        if first:
            with files.atomic_writer(self.output_path(weights.step, shard)) as file:
                file.writelines(map(files.json_line, itertools.chain(first, own)))
        else:
            self.output_path(weights.step, shard).unlink(missing_ok=True)
        self.drop_other_shards(weights.step, range(shards))
        return means({name: (pair[0], pair[1]) for name, pair in totals.items()}) | further

    def _results(self, weights: Weights) -> Iterator[Any]:
        session, backend = self.session, self.session.backend
        batches, microbatches = session.feed(self._data)
        step = self._step or backend.compile(
            functools.partial(eval_step, session.task, backend, microbatches)
        )
        self._step = step  # type: ignore[assignment]
        progress = console.Progress(f"eval {self.dataset}", self._data.num_batches(), "batch")
        with contextlib.closing(batches), progress:
            # Each batch is started before the one before it is fetched.
            started = (step(weights.params, batch) for batch in batches)
            for results, _ in itertools.pairwise(itertools.chain(started, [None])):
                yield backend.fetch(results)
                progress.advance()


def evaluations(session: Session, job: Job) -> list[Pass]:
    if not session.datasets["eval"]:
        hint = " Add --fdl.eval_files=PATH." if "eval_files" in session.experiment.knobs() else ""
        raise UserError(f"{session.experiment.qualified_name()} has no evaluation set.{hint}")
    return [Evaluation(session, job, dataset) for dataset in session.datasets["eval"]]
