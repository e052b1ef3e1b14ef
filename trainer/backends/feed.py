"""Feeds a dataset to the devices: this process's rows, padded, placed and prefetched."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import trees
from ..core.arithmetic import round_up
from ..core.errors import UserError
from ..core.protocols import Batch, Dataset
from .base import Backend
from .sharding import is_text, pad_rows


class Fed(NamedTuple):
    """A batch on the devices, and the labels that stay on the host."""

    batch: Batch
    labels: dict[str, list[Any]]
    """The strings and the `id` of this process's real rows."""


def feed(
    dataset: Dataset,
    backend: Backend,
    microbatches: int,
    start: int,
    prefetch: int,
    stop: int | None = None,
) -> Generator[Fed]:
    """Pads each batch with rows of zeros until it divides among devices and microbatches.

    `row_ids` is added: each row's place in the global batch, or -1 for padding. Outside
    training, so is `row_numbers`, its place in the dataset. Rows from `stop` on are left out.
    """
    multiple = backend.row_shards * microbatches
    total = round_up(dataset.batch_size, multiple)
    local = backend.local_rows(total)
    real = range(dataset.batch_size)[local.start : local.stop]

    def placed() -> Iterator[Fed]:
        first_shapes = None
        for number, given in enumerate(dataset.batches(start, real)):
            batch, labels, count = take_apart(dataset, given, len(real))
            if stop is not None:
                count = min(count, max(stop - start - number * dataset.batch_size - real.start, 0))
            padded = jax.tree.map(lambda x, n=count: pad_rows(x[:n], len(local)), batch)
            shapes = {n: (x.dtype, x.shape[1:]) for n, x in trees.flatten(padded).items()}
            first_shapes = first_shapes or shapes
            if shapes != first_shapes:
                raise UserError(
                    f"The rows of the dataset {dataset.name} changed from {_told(first_shapes)} to "
                    f"{_told(shapes)}. Every batch must have the same fields, shapes and types."
                )
            ids = np.array(local, np.int32)
            ids[count:] = -1
            if not dataset.is_training:
                padded["row_numbers"] = (start + number * dataset.batch_size + ids).astype(
                    np.uint32
                )
            yield Fed(backend.place({**padded, "row_ids": ids}, total), labels)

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


def _told(shapes: dict[str, Any]) -> str:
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
