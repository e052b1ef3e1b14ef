"""The base class of losses that are defined outside the model, and helpers for writing one."""

import abc
import dataclasses
from typing import Any

import jax

from ..core.protocols import Batch, Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective(abc.ABC):
    """Takes the place of the model's own `compute_loss`. It has no weights, so the model still
    decodes and exports as it is."""

    @property
    def uses_reference(self) -> bool:
        """Whether batches get `reference`: the result of `reference_values` under the job's
        initial weights."""
        return type(self).reference_values is not Objective.reference_values

    @property
    def updates_per_batch(self) -> int:
        """If it is above 1, `batch["update"]` numbers the updates from 0."""
        return 1

    @abc.abstractmethod
    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        """Returns (sum, weight) metrics, with `loss` among them, and outputs for each row.
        `model` and the experiment's `companions` come with their weights bound."""

    def reference_values(self, model: Any, batch: Batch) -> jax.Array:
        raise NotImplementedError


def token_logprobs(model: Any, batch: Batch) -> jax.Array:
    """[batch, time]: the log-probability of each scored target, and zero elsewhere."""
    hidden = model.compute_predictions(batch)["hidden"]
    return model.token_logprobs(hidden, batch["targets"], batch["weights"])


def without_dropout(batch: Batch) -> Batch:
    """For a frozen model: layers apply dropout only to a batch that has `row_keys`."""
    return {name: x for name, x in batch.items() if name != "row_keys"}


def token_means(batch: Batch, **values: jax.Array) -> Metrics:
    """Metrics from values for each token, [batch, time]. Only scored tokens count."""
    weights = batch["weights"]
    return {name: ((x * weights).sum(), weights.sum()) for name, x in values.items()}


def example_means(batch: Batch, **values: jax.Array) -> Metrics:
    """Metrics from values for each example, [batch, examples]. Padding does not count."""
    is_real = batch["examples"] > 0
    return {name: (x.sum(where=is_real), is_real.sum()) for name, x in values.items()}
