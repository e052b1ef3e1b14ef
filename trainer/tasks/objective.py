"""A loss apart from its model. It runs on the one training loop, whatever the backend."""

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
        """Whether batches get `reference`: what `reference_values` gives with the weights that
        the job began from."""
        return type(self).reference_values is not Objective.reference_values

    @property
    def updates_per_batch(self) -> int:
        """With more than 1, the batch's `update` counts them from 0."""
        return 1

    @abc.abstractmethod
    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        """As a model's: (sum, weight) pairs with `loss` among them, and outputs for each row.
        `model` and the experiment's `companions` come with their weights bound."""

    def reference_values(self, model: Any, batch: Batch) -> jax.Array:
        raise NotImplementedError


def token_logprobs(model: Any, batch: Batch) -> jax.Array:
    """[batch, time]: of each scored target, and zero elsewhere."""
    hidden = model.compute_predictions(batch)["hidden"]
    return model.token_logprobs(hidden, batch["targets"], batch["weights"])


def example_means(batch: Batch, **values: jax.Array) -> Metrics:
    """Metrics from values for each example, [batch, examples]. Empty places do not count."""
    is_real = batch["examples"] > 0
    return {name: (x.sum(where=is_real), is_real.sum()) for name, x in values.items()}
