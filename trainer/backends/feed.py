"""Feeds a dataset to the devices: this process's rows, padded, placed and prefetched."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterator

import jax
import numpy as np

from ..core.contracts import Batch, Dataset
from ..core.errors import UserError
from .base import Backend


def feed(
    dataset: Dataset, backend: Backend, microbatches: int, start: int, prefetch: int
) -> Generator[Batch, None, None]:
    """Pads each batch with rows of zeros until it divides among devices and microbatches.

    `row_ids` is added: each row's place in the global batch, or -1 for padding.
    """
    multiple = backend.row_shards * microbatches
    total = -(-dataset.batch_size // multiple) * multiple
    local = backend.local_rows(total)
    real = range(dataset.batch_size)[local.start : local.stop]

    def placed() -> Iterator[Batch]:
        first_shapes = None
        for batch in dataset.batches(start, real):
            count = len(jax.tree.leaves(batch)[0])
            padded = jax.tree.map(lambda array: _pad(np.asarray(array), len(local)), batch)
            shapes = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape[1:])}", padded)
            first_shapes = first_shapes or shapes
            if shapes != first_shapes:
                raise UserError(
                    f"The rows of {dataset.name} changed from {first_shapes} to {shapes}."
                )
            ids = np.array(local, np.int32)
            ids[count:] = -1
            yield backend.place({**padded, "row_ids": ids}, total)

    return _prefetched(placed(), prefetch)


def _pad(array: np.ndarray, rows: int) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def _prefetched(batches: Iterator[Batch], depth: int) -> Generator[Batch, None, None]:
    ready: queue.Queue[Batch | BaseException | None] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            for batch in itertools.chain(batches, [None]):
                ready.put(batch)
                if closed.is_set():
                    return
        except BaseException as error:
            ready.put(error)

    producer = threading.Thread(target=produce, name="feed", daemon=True)
    producer.start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        closed.set()
        while producer.is_alive():
            with contextlib.suppress(queue.Empty):
                ready.get(timeout=0.001)
