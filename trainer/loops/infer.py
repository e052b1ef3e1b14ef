"""Runs a model's method over a dataset, and writes a record for each example."""

import collections
import itertools
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from ..core import authors, console, files, trees
from ..core.errors import UserError
from ..core.protocols import Batch, Dataset, Metrics, ProcessesDecodeOutput, Record, Tree
from ..distributed import processes
from ..inference.method_runner import Method
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights
from ..job.writer import read_records
from .evaluate import evaluation_sets

_DEFAULT_METHODS = ("predict", "score", "compute_predictions")


class Inference(Pass):
    """The first process writes every record, in order, so a rerun may have other processes."""

    output_name = "output"

    def __init__(
        self, session: Session, launch: Launch, dataset: Dataset, method: str, suffix: str = "jsonl"
    ) -> None:
        self._method, self._suffix = Method(session.task.model, method), suffix
        self._data = dataset.for_method(method)
        self.kind = getattr(self, "kind", f"infer_{method}")
        super().__init__(session, launch, dataset, self._data.prepare(session.runtime))

    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        path = self.output_path(weights.step, 0)
        draft = self.draft(path, weights.id) if processes.is_leader() else None
        done = processes.on_leader(lambda: draft.rows if draft else 0)
        if done:
            console.say(f"{self.kind} {self.dataset}: {done:,} examples were done before.")
        started, rows = (
            time.monotonic(),
            self._rows(weights, check_stop, self._data.first_row_of(done)),
        )
        if draft:
            records = map(self._finished, self._data.records(done, rows))
            while part := list(itertools.islice(records, self._data.batch_size)):
                draft.append(*part)
        collections.deque(rows, maxlen=0)
        seconds = time.monotonic() - started
        count = processes.on_leader(lambda: draft.rows if draft else 0)
        if draft:
            draft.publish(_write_parquet if self._suffix == "parquet" else files.publish)
        return {"examples": count, "examples_per_second": (count - done) / seconds}

    def show(self, row: Record) -> None:
        super().show(row)
        console.say(f"Wrote {self.output_path(row['step'], 0)}")

    def output_path(self, step: int, shard: int) -> epath.Path:
        return self.outputs / f"{self._method.name}_{step}.{self._suffix}"

    def outputs_of(self, step: int) -> list[epath.Path]:
        return [self.output_path(step, 0)]

    def _rows(
        self, weights: Weights, check_stop: Callable[[], None], start: int
    ) -> Iterator[Record]:
        state, size = (weights.variables, np.asarray(weights.key)), self._data.batch_size
        own = self.session.backend.local_rows
        for _, outputs, labels in self.forward(self._data, self._apply, state, check_stop, start):
            count = int(outputs["is_real"].sum())
            columns = trees.flatten(outputs["outputs"])
            if labels and jax.process_count() > 1:
                first = own(len(outputs["is_real"])).start
                shares = processes.exchange("labels", [first, _decoded(labels)])
                labels = {name: [None] * size for name in labels}
                for (first, share), name in itertools.product(shares, labels):
                    labels[name][first : first + len(share[name])] = share[name]
            columns = _decoded(labels) | columns
            for row in zip(*(column[:count] for column in columns.values()), strict=True):
                yield dict(zip(columns, row, strict=True))

    def _apply(self, state: Tree, batch: Batch) -> tuple[Metrics, Batch]:
        variables, key = state
        key = jax.random.fold_in(jax.random.wrap_key_data(key), batch["row_numbers"][0])
        outputs = self._method(variables, key, batch)[0]
        outputs = outputs if isinstance(outputs, dict) else {"output": outputs}
        owner = f"{type(self._method.model).__name__}.{self._method.name}"
        authors.check_per_row(owner, outputs, batch)
        return {}, {"outputs": outputs, "is_real": batch["row_ids"] >= 0}

    def _finished(self, record: Record) -> Record:
        return {name: _plain(value) for name, value in record.items()}


class MethodDecoding(Inference):
    """Decoding for a model that has its own `decode(batch)`."""

    kind, output_name = "decode", "decoder_out"
    output_path = Pass.output_path

    def _finished(self, record: Record) -> Record:
        model = self._method.model
        is_processed = isinstance(model, ProcessesDecodeOutput)
        return super()._finished(model.process_decode_out(record) if is_processed else record)


def inferences(session: Session, launch: Launch, method: str | None, suffix: str) -> list[Pass]:
    known = authors.public_methods(session.task.model)
    method = method or next((name for name in _DEFAULT_METHODS if name in known), "predict")
    return [Inference(session, launch, data, method, suffix) for data in evaluation_sets(session)]


def _decoded(labels: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {
        name: [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
        for name, items in labels.items()
    }


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind in "fV":  # V is bfloat16.
        value = value.astype(np.float64)
        value = value if np.isfinite(value).all() else np.where(np.isfinite(value), value, None)
    return value.tolist()


def _write_parquet(draft: pathlib.Path, path: epath.Path) -> None:
    import pyarrow
    import pyarrow.parquet

    def tables(schema: Any = None) -> Iterator[Any]:
        records = read_records(draft)
        while part := list(itertools.islice(records, 1024)):
            names = schema.names if schema else dict.fromkeys(itertools.chain.from_iterable(part))
            yield pyarrow.table({name: [row.get(name) for row in part] for name in names}, schema)

    try:
        schema = pyarrow.unify_schemas([t.schema for t in tables()], promote_options="permissive")
        with files.atomic_writer(path) as file, pyarrow.parquet.ParquetWriter(file, schema) as out:
            for table in tables(schema):
                out.write_table(table)
    except pyarrow.ArrowException as error:
        raise UserError(f"The records do not fit Parquet's columns: {error}. Use jsonl.") from None
