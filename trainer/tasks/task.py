"""A model with its learner, and the state that training carries from step to step."""

import copy
import dataclasses
import functools
from collections.abc import Collection
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from ..core import authors, trees
from ..core.errors import UserError
from ..core.protocols import Batch, Metrics, Model, QuantizesFrozenWeights, Tree, WeightSource
from ..data.text.tokenizers import Tokenizer
from ..kernels import tuning
from .learner import Learner
from .objective import Objective, without_dropout


class TrainState(struct.PyTreeNode):
    """All that training carries from step to step, and that a checkpoint holds."""

    step: Any
    params: Tree
    opt_state: Any
    ema: dict[str, Any]
    """Moving averages of the trainable weights, by name; empty when off."""
    rng: Any
    skipped_steps: Any
    skipped_in_a_row: Any
    model_state: Tree = struct.field(default_factory=dict)
    """The model's collections beside `params`, such as `batch_stats`."""
    reference: dict[str, Any] = struct.field(default_factory=dict)
    """The trainable weights as the job began, by name, if the objective compares with those."""
    companions: dict[str, Tree] = struct.field(default_factory=dict)
    """The weights of the frozen models that the objective runs. No checkpoint holds these."""


@dataclasses.dataclass(kw_only=True)
class Task:
    """A model, and what trains it. Every mode takes the model from here."""

    model: Any
    """A Linen module that follows the `Model` protocol."""
    learner: Learner | None = None
    tokenizer: Tokenizer | None = None
    pretrained: WeightSource | None = None
    train_new_weights: bool = True
    """Whether weights that `pretrained` lacks are trained beside adapters."""
    frozen_dtype: str = "auto"
    """How matrices that are not trained are held: `int8`, `int4`, or as they are."""

    objective: Objective | None = None
    """Gives the loss, in place of the model."""
    stores_reference: bool = False
    """Whether the datasets hold the reference's values, so that the state needs no weights."""

    companions: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)
    """The frozen models that the objective runs, by name."""
    frozen: tuple[dict[str, Any], dict[str, Tree]] = dataclasses.field(
        default=({}, {}), init=False, repr=False
    )
    """The training state's `reference` and `companions`, as `with_model_state` binds them."""
    has_model_state = False
    model_state: Tree = dataclasses.field(default=None, init=False, repr=False)
    _updates_state = False

    @property
    def has_stored_reference(self) -> bool:
        """Whether the objective has a reference, and the datasets hold its scores."""
        return bool(self.objective and self.objective.uses_reference and self.stores_reference)

    @property
    def keeps_reference(self) -> bool:
        """Whether the objective has a reference, and the training state holds its weights."""
        return bool(self.objective and self.objective.uses_reference and not self.stores_reference)

    def init_params(self, key: jax.Array, batch: Batch) -> Tree:
        """Fresh weights, each boxed with its logical axis names if it has any."""
        return self._init(key, batch)[0]

    def init_model_state(self, key: jax.Array, batch: Batch) -> Tree:
        return self._init(key, batch)[1]

    def trainable(self, names: Collection[str]) -> list[str]:
        assert self.learner
        source = self.pretrained if self.learner.train_only and self.train_new_weights else None
        # A quantized matrix is several arrays, but patterns name it as one.
        owners = ((name.rpartition(".")[0], name) for name in names)
        names = dict.fromkeys(owner if owner in self._forms else name for owner, name in owners)
        return self.learner.trainable(names, set(names) - source.names() if source else ())

    def frozen_forms(self, names: Collection[str]) -> dict[str, str]:
        """Of these weights, those that are held quantized, each with its dtype."""
        if self.frozen_dtype == "auto":
            return {}
        forms = self._forms
        frozen = set(names) - set(self.trainable(names) if self.learner else ())
        if not frozen & forms.keys():
            raise UserError(
                f"frozen_dtype={self.frozen_dtype} has no effect, since no matrix is frozen. Set "
                "lora_rank or freeze. To quantize for decoding alone, use weight_dtype."
            )
        return {name: forms[name] for name in names if name in frozen and name in forms}

    @functools.cached_property
    def _forms(self) -> dict[str, str]:
        can_hold = self.frozen_dtype != "auto" and isinstance(self.model, QuantizesFrozenWeights)
        return self.model.frozen_forms(self.frozen_dtype) if can_hold else {}

    def init_state(self, params: Tree, seed: Any) -> TrainState:
        assert self.learner
        named = trees.flatten(params)
        trainable = {name: named[name] for name in self.trainable(named)}
        zero = jnp.zeros((), jnp.int32)
        return TrainState(
            step=zero,
            params=params,
            opt_state=self.learner.init(trainable),
            ema=jax.tree.map(jnp.copy, trainable) if self.learner.ema_decay else {},
            reference=jax.tree.map(jnp.copy, trainable) if self.keeps_reference else {},
            rng=jax.random.key_data(jax.random.key(seed)),
            skipped_steps=zero,
            skipped_in_a_row=zero,
        )

    def forward(
        self, params: Tree, batch: Batch, key: jax.Array | None = None
    ) -> tuple[Metrics, Batch]:
        """The metrics and per-row outputs of a batch. Only training passes a dropout `key`."""
        rngs, state = None if key is None else {"dropout": key}, self.model_state or {}
        mutable = list(state) if self._updates_state else []
        if self.objective and self.keeps_reference:
            first = jax.lax.stop_gradient({"params": trees.fill(params, self.frozen[0]), **state})
            score = self.objective.reference_values
            values = self.model.apply(first, without_dropout(batch), method=score)
            batch = batch | {"reference": values}
        method = self._objective_loss if self.objective else _forward
        results, updated = self.model.apply(
            {"params": params, **state}, batch, rngs=rngs, method=method, mutable=mutable
        )
        if updated:
            self.model_state = nn.unbox(updated)
        return results

    def with_model_state(self, state: Tree, training: bool, frozen: Any = ({}, {})) -> Self:
        """A copy whose `forward` uses `state` and, in training, replaces its `model_state`."""
        bound = copy.copy(self)
        bound.model_state, bound._updates_state, bound.frozen = state, training, frozen
        return bound

    def evaluate(self, variables: Tree, batch: Batch) -> tuple[Metrics, Batch]:
        """`variables` may have `frozen` beside the model's own collections."""
        state = {name: x for name, x in variables.items() if name not in ("params", "frozen")}
        bound = self.with_model_state(state, False, variables.get("frozen", ({}, {})))
        return bound.forward(variables["params"], batch)

    def _objective_loss(self, model: Any, batch: Batch) -> tuple[Metrics, Batch]:
        assert self.objective
        companions = {
            name: self.companions[name].bind({"params": params})
            for name, params in self.frozen[1].items()
        }
        with authors.in_authors_terms(batch):
            result = self.objective.compute_loss(model, batch, **companions)
        metrics, outputs = _checked(type(self.objective).__name__, result, batch)
        occupied = batch.get("segment_ids", batch.get("weights"))
        tokens = {} if occupied is None else {"tokens": (jnp.float32(occupied != 0).sum(), 1.0)}
        examples = {"examples": batch["examples"]} if "examples" in batch else {}
        return tokens | metrics, outputs | examples

    def _init(self, key: jax.Array, batch: Batch) -> tuple[Tree, Tree]:
        if not isinstance(self.model, nn.Module):
            raise UserError(f"A task's model must be a Flax Linen module, not {self.model!r:.60}.")
        with tuning.portable_kernels():
            variables = self.model.init(key, batch, method=_forward)
        if "params" not in variables:
            raise UserError(f"{type(self.model).__name__} has no parameters to train.")
        state = {name: x for name, x in variables.items() if name not in ("params", "summaries")}
        self.has_model_state = bool(state)
        return variables["params"], state


def _forward(model: Any, batch: Batch) -> tuple[Metrics, Batch]:
    for method in () if isinstance(model, Model) else ("compute_predictions", "compute_loss"):
        authors.require_method(model, method, ", which every model needs")
    with authors.in_authors_terms(batch):
        result = model.compute_loss(model.compute_predictions(batch), batch)
    return _checked(type(model).__name__, result, batch)


def _checked(owner: str, result: Any, batch: Batch) -> tuple[Metrics, Batch]:
    metrics = result[0] if isinstance(result, tuple) and len(result) == 2 else None
    if (
        not isinstance(metrics, dict)
        or "loss" not in metrics
        or not all(map(_is_pair, metrics.values()))
    ):
        raise UserError(
            f"{owner}.compute_loss must return (metrics, per_row): metrics maps "
            "'loss' and any other names to scalar (sum, weight) pairs; per_row is a dict of arrays."
        )
    authors.check_per_row(f"{owner}.compute_loss", result[1], batch)
    return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), metrics), result[1]


def _is_pair(metric: Any) -> bool:
    return isinstance(metric, tuple) and [jnp.ndim(part) for part in metric] == [0, 0]
