"""Feeds a dataset to the devices: this process's rows, padded, placed and prefetched."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import trees
from ..core.arithmetic import round_up
from ..core.errors import UserError
from ..core.protocols import Batch, Dataset, PackingDataset
from .base import Backend
from .sharding import is_text, pad_rows


class Fed(NamedTuple):
    """A batch on the devices, and the labels that stay on the host."""

    batch: Batch
    labels: dict[str, list[Any]]
    """The strings and the `id` of this process's real rows."""


class Placer:
    """Pads a dataset's batches with rows of zeros until they divide among devices and
    microbatches, and places them.

    `row_ids` is added: each row's place in the global batch, or -1 for padding. Outside
    training, so is `row_numbers`, its place in the dataset.
    """

    def __init__(self, dataset: Dataset, backend: Backend, microbatches: int) -> None:
        self._dataset, self._backend = dataset, backend
        self._total = round_up(rows_in_a_batch(dataset), backend.row_shards * microbatches)
        local = backend.local_rows(self._total)
        self.rows = range(rows_in_a_batch(dataset))[local.start : local.stop]
        """The rows of each batch that this process provides."""
        self._order, self._first_shapes = np.arange(len(local)), dict[str, Any]()
        if isinstance(dataset, PackingDataset):
            # Rows are dealt to the devices in turn, so that padding fills the last microbatches.
            self._order = self._order.reshape(self._total // backend.row_shards, -1).T.ravel()
        self._ids = np.array(local, np.int32)

    def place(self, given: Batch, first: int = 0, stop: int | None = None) -> Fed:
        """`first` is the batch's place in the dataset. Rows from `stop` on are left out."""
        dataset = self._dataset
        batch, labels, count = take_apart(dataset, given, len(self.rows))
        if stop is not None:
            count = min(count, max(stop - first - self.rows.start, 0))
        padded = jax.tree.map(lambda x: pad_rows(x[:count], len(self._ids)), batch)
        padded["row_ids"] = np.where(np.arange(len(self._ids)) < count, self._ids, np.int32(-1))
        if not dataset.is_training:
            padded["row_numbers"] = (first + padded["row_ids"]).astype(np.uint32)
        if isinstance(dataset, PackingDataset):
            padded = jax.tree.map(lambda x: x[self._order], padded)
        else:
            self._require_same_shapes(batch)
        return Fed(self._backend.place(padded, self._total), labels)

    def _require_same_shapes(self, batch: Batch) -> None:
        shapes = {name: (x.dtype, x.shape[1:]) for name, x in trees.flatten(batch).items()}
        self._first_shapes = self._first_shapes or shapes
        if shapes != self._first_shapes:
            raise UserError(
                f"The rows of the dataset {self._dataset.name} changed from "
                f"{_describe(self._first_shapes)} to {_describe(shapes)}. Every batch must have "
                "the same fields, shapes and types."
            )


def rows_in_a_batch(dataset: Dataset) -> int:
    return dataset.most_rows if isinstance(dataset, PackingDataset) else dataset.batch_size


def feed(
    dataset: Dataset,
    backend: Backend,
    microbatches: int,
    start: int,
    prefetch: int,
    stop: int | None = None,
) -> Generator[Fed]:
    """The batches from place `start` on, without what lies from `stop` on."""
    placer = Placer(dataset, backend, microbatches)

    def placed() -> Iterator[Fed]:
        firsts = itertools.count(start, dataset.batch_size)
        if isinstance(dataset, PackingDataset):
            yield from map(
                placer.place, dataset.batches(start, placer.rows, stop), firsts, strict=False
            )
        else:
            for first, given in zip(firsts, dataset.batches(start, placer.rows), strict=False):
                yield placer.place(given, first, stop)

    return _prefetched(placed(), prefetch)


def take_apart(dataset: Dataset, batch: Any, asked: int) -> tuple[Batch, dict[str, list[Any]], int]:
    """A dataset's batch as its arrays, its labels and its number of rows."""
    method = f"{type(dataset).__name__}.batches"
    if not isinstance(batch, dict) or not batch:
        raise UserError(f"{method} must yield dicts of arrays, not {batch!r:.60}.")
    batch = jax.tree.map(np.asarray, batch, is_leaf=lambda node: not isinstance(node, dict))
    counts = {name: array.shape[:1] for name, array in trees.flatten(batch).items()}
    count, *others = set(counts.values())
    if others or not count or count[0] > asked:
        found = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in counts.items())
        raise UserError(f"{method} was asked for {asked} rows in each field, but {found}.")
    labels = {name: x.tolist() for name, x in batch.items() if name == "id" or is_text(x)}
    return {name: x for name, x in batch.items() if not is_text(x)}, labels, count[0]


def _describe(shapes: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (dtype, shape) in shapes.items())


def _prefetched(batches: Iterator[Fed], depth: int) -> Generator[Fed]:
    ready: queue.Queue[Fed | BaseException] = queue.Queue(depth)

    def produce() -> None:
        with contextlib.suppress(queue.ShutDown):
            try:
                for batch in batches:
                    ready.put(batch)
            except BaseException as error:
                ready.put(error)
        ready.shutdown()

    producer = threading.Thread(target=produce, name="feed", daemon=True)
    producer.start()
    try:
        with contextlib.suppress(queue.ShutDown):
            while not isinstance(item := ready.get(), BaseException):
                yield item
            raise item
    finally:
        ready.shutdown(immediate=True)
        producer.join()
