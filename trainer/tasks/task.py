"""A model with its learner, and the state that training carries from step to step."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from ..core import authors, trees
from ..core.contracts import Batch, Metrics, Tree, WeightSource
from ..core.errors import UserError
from ..data.tokenizers import Tokenizer
from .learner import Learner


class TrainState(struct.PyTreeNode):
    step: Any
    params: Tree
    opt_state: Any
    ema: dict[str, Any]
    """Moving averages of the trainable weights, by name; empty when off."""
    rng: Any
    skipped_steps: Any
    skipped_in_a_row: Any


@dataclasses.dataclass(kw_only=True)
class Task:
    model: Any
    """A Linen module with `compute_predictions(batch)` and `compute_loss(predictions, batch)`."""
    learner: Learner | None = None
    tokenizer: Tokenizer | None = None
    pretrained: WeightSource | None = None

    def init_params(self, key: jax.Array, batch: Batch) -> Tree:
        """Fresh weights, each boxed with its logical axis names if it has any."""
        if not isinstance(self.model, nn.Module):
            raise UserError(f"A task's model must be a Flax Linen module, not {self.model!r:.60}.")
        variables = self.model.init(key, batch, method=_forward)
        if set(variables) - {"summaries"} != {"params"}:
            raise UserError(f"A model may only have 'params' variables, not {sorted(variables)}.")
        return variables["params"]

    def init_state(self, params: Tree, seed: Any) -> TrainState:
        assert self.learner
        named = trees.flatten(params)
        trainable = {name: named[name] for name in self.learner.trainable(named)}
        zero = jnp.zeros((), jnp.int32)
        return TrainState(
            step=zero,
            params=params,
            opt_state=self.learner.direction().init(trainable),
            ema=jax.tree.map(jnp.copy, trainable) if self.learner.ema_decay else {},
            rng=jax.random.key_data(jax.random.key(seed)),
            skipped_steps=zero,
            skipped_in_a_row=zero,
        )

    def forward(
        self, params: Tree, batch: Batch, key: jax.Array | None = None
    ) -> tuple[Metrics, Batch]:
        """The metrics and per-row outputs of a batch. Only training passes a dropout `key`."""
        rngs = None if key is None else {"dropout": key}
        return self.model.apply({"params": params}, batch, rngs=rngs, method=_forward)


def _forward(model: nn.Module, batch: Batch) -> tuple[Metrics, Batch]:
    for method in ("compute_predictions", "compute_loss"):
        authors.require_method(model, method, ", which every model needs")
    with authors.in_authors_terms(batch):
        result = model.compute_loss(model.compute_predictions(batch), batch)
    metrics = result[0] if isinstance(result, tuple) and len(result) == 2 else None
    if (
        not isinstance(metrics, dict)
        or "loss" not in metrics
        or not all(map(_is_pair, metrics.values()))
    ):
        raise UserError(
            f"{type(model).__name__}.compute_loss must return (metrics, per_row): metrics maps "
            "'loss' and any other names to scalar (sum, weight) pairs; per_row is a dict of arrays."
        )
    authors.check_per_row(f"{type(model).__name__}.compute_loss", result[1], batch)
    return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), metrics), result[1]


def _is_pair(metric: Any) -> bool:
    return isinstance(metric, tuple) and [jnp.ndim(part) for part in metric] == [0, 0]
