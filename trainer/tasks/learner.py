"""How gradients become updates: the optimizer, its schedule, clipping and freezing."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core import trees
from ..core.errors import UserError, unknown
from . import muon
from .muon import Named


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """Turns gradients into new weights. Weights are a flat map from dotted names to arrays."""

    learning_rate: float
    num_steps: int
    optimizer: str | optax.GradientTransformation = "adamw"
    """A name, or any of optax's optimizers with its own learning rate."""
    schedule: str | optax.Schedule = "cosine"
    warmup_steps: int = 0
    final_lr_fraction: float = 0.1
    decay_steps: int | None = None
    """Before these last steps, the rate is constant."""
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.99
    clip_norm: float | None = 1.0
    ema_decay: float = 0.0
    freeze: Sequence[str] = ()
    """Patterns of the weights that get no gradient and no optimizer state."""
    train_only: str | None = None
    """A pattern outside of which every weight is frozen."""
    train_also: Sequence[str] = ()
    """Patterns that are exempt from `train_only`."""
    dtype: str = "float32"
    """The model's. On an accelerator, Muon multiplies in it and pmap sends gradients in it."""
    layer_stats: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.schedule, str) or callable(self.schedule)):
            raise UserError(
                f"A schedule must be a function of the step, not {self.schedule!r:.60}."
            )
        if not isinstance(self.optimizer, str | optax.GradientTransformation):
            raise UserError(f"An optimizer must be one of optax's, not {self.optimizer!r:.60}.")
        if self.decay_steps and self.schedule == "constant":
            raise UserError("decay_steps contradicts schedule=constant. Use schedule=wsd.")
        if self.train_also and not self.train_only:
            raise UserError("train_also has no effect without lora_rank or prefix_length.")

    def trainable(self, names: Iterable[str], also: Iterable[str] = ()) -> list[str]:
        """`also` is exempt from `train_only` too."""
        names = list(names)
        chosen = set(
            trees.matching("train_only", self.train_only, names) if self.train_only else names
        )
        chosen.update(also, *(trees.matching("train_also", p, names) for p in self.train_also))
        chosen.difference_update(*(trees.matching("freeze", p, names) for p in self.freeze))
        if not chosen:
            raise UserError(f"freeze={list(self.freeze)} leaves no weight to train.")
        return [name for name in names if name in chosen]

    def rate_at(self, step: Any) -> Any:
        """The learning rate of the update that follows `step` completed ones."""
        if not isinstance(self.schedule, str):
            return jnp.asarray(self.schedule(step), jnp.float32)
        length = self.decay_steps or max(self.num_steps - self.warmup_steps, 1)
        start = self.num_steps - length if self.decay_steps else self.warmup_steps
        done = jnp.clip((step - start) / length, 0, 1)
        remaining: dict[str, Any] = {
            "constant": lambda: 1.0,
            "cosine": lambda: (1 + jnp.cos(jnp.pi * done)) / 2,
            "linear": lambda: 1 - done,
            "wsd": lambda: jnp.minimum(1, (1 - done) / (1 if self.decay_steps else 0.4)),
        }
        if self.schedule not in remaining:
            raise unknown("schedule", self.schedule, remaining)
        decay = self.final_lr_fraction + (1 - self.final_lr_fraction) * remaining[self.schedule]()
        return self.learning_rate * jnp.minimum((step + 1) / (self.warmup_steps + 1), 1) * decay

    def direction(self) -> optax.GradientTransformation:
        """The named optimizer at a learning rate of 1, such as `optax.adamw(1.0)`."""
        adam = optax.scale_by_adam(self.beta1, self.beta2)
        if self.optimizer == "adamw":
            scale = adam
        elif self.optimizer == "muon":
            scale = optax.partition(
                {"muon": muon.scale_by_muon(self.beta1, self.dtype), "adam": adam}, muon.labels
            )
        elif self.optimizer == "adafactor":
            scale = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
        elif self.optimizer == "sgd":
            scale = optax.trace(self.beta1) if self.beta1 else optax.identity()
        else:
            raise unknown("optimizer", self.optimizer, ["adamw", "muon", "adafactor", "sgd"])
        decay = optax.add_decayed_weights(self.weight_decay, _matrices)
        return optax.chain(scale, decay, optax.scale(-1))

    def transformation_for(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(self.direction(), optax.scale_by_schedule(schedule))

    def check(self, params: Named) -> None:
        """Refuses a decay that does not fit in the run, and a user's optimizer that would raise
        the loss. `params` may be abstract."""
        if self.decay_steps and self.decay_steps + self.warmup_steps > self.num_steps:
            raise UserError(
                f"decay_steps ({self.decay_steps}) and warmup_steps ({self.warmup_steps}) do not "
                f"fit in the run's {self.num_steps} steps."
            )
        if not isinstance(self.optimizer, str) or type(self).direction is not Learner.direction:
            _require_descent(self._optimizer(), params)

    def init(self, params: Named) -> Any:
        return self._optimizer().init(params)

    def update(
        self, step: jax.Array, params: Named, gradients: Named, state: Any, loss: Any = 0.0
    ) -> tuple[Named, Any, jax.Array]:
        """Returns the new weights, the new optimizer state and the norm before clipping."""
        norm = optax.tree.norm(gradients)
        if self.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradients)
        updates, state = self._optimizer().update(gradients, state, params, value=loss)
        if isinstance(self.optimizer, str):
            # The run's step, unlike the optimizer's own count, survives a change of optimizer.
            updates = optax.tree.scale(self.rate_at(step), updates)
        return optax.apply_updates(params, updates), state, norm

    def _optimizer(self) -> optax.GradientTransformationExtraArgs:
        named = isinstance(self.optimizer, str)
        return optax.with_extra_args_support(self.direction() if named else self.optimizer)


def _require_descent(optimizer: optax.GradientTransformationExtraArgs, params: Named) -> None:
    """Refuses one that lacks optax's minus sign, by trying it on tiny weights of the same names."""
    zeros = {name: np.zeros((2,) * array.ndim, np.float32) for name, array in params.items()}

    def movement() -> jax.Array:
        weights = jax.tree.map(jnp.asarray, zeros)
        state, total = optimizer.init(weights), 0
        for _ in range(2):  # A warm-up may start at a rate of zero.
            updates, state = optimizer.update(
                optax.tree.ones_like(weights), state, weights, value=1.0
            )
            total += optax.tree.sum(updates)
        return jnp.asarray(total)

    try:
        climbs = jax.jit(movement)() > 0
    except TypeError, ValueError:  # It takes only the real shapes.
        return
    if climbs:
        raise UserError(
            "The optimizer moves the weights along the gradient, which would raise the loss. End "
            "it with optax.scale_by_learning_rate, as optax.adamw does."
        )


def _matrices(params: Named) -> dict[str, bool]:
    """Which weights decay. Experts' biases have two axes too, so they are told by name."""
    biases = (".gate_bias", ".up_bias", ".down_bias")
    return {name: array.ndim >= 2 and not name.endswith(biases) for name, array in params.items()}
