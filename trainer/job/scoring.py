"""Scores packed examples outside the training step, for a reference or a reward model."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ..backends.feed import Placer
from ..backends.sharding import replicate_to_local_data
from ..core.protocols import Batch, Metrics, Tree
from ..data.text.group_dataset import GroupDataset, by_example
from ..tasks.steps import forward_step
from .session import Session


class GroupScorer:
    """`method(model, batch)` gives [batch, examples, ...]. Every process must call the scorer."""

    def __init__(
        self, session: Session, dataset: GroupDataset, method: Callable[[Any, Batch], jax.Array]
    ) -> None:
        microbatches = session.plan(dataset, dataset.blank_row).microbatches
        model, self._placer = session.task.model, Placer(dataset, session.backend, microbatches)
        self.rows = self._placer.rows
        """The part of each batch that this process provides."""

        def apply(params: Tree, batch: Batch) -> tuple[Metrics, Batch]:
            values = model.apply({"params": params}, batch, method=method)
            return {}, {"values": values, "examples": batch["examples"]}

        step = functools.partial(forward_step, apply, session.backend, microbatches)
        self._step = session.backend.compile(step)

    def __call__(self, params: Tree, batch: Batch) -> dict[int, Any]:
        """The values of all processes' examples, by their numbers."""
        _, outputs = replicate_to_local_data(self._step(params, self._placer.place(batch).batch))
        return {number: own["values"] for number, own in by_example(outputs).items()}
