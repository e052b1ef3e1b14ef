"""How gradients become updates: the optimizer, its schedule, clipping and freezing."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core import trees
from ..core.errors import UserError, unknown
from . import muon

Named = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    learning_rate: float
    num_steps: int
    optimizer: str = "adamw"
    schedule: str = "cosine"
    warmup_steps: int = 0
    final_lr_fraction: float = 0.1
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.99
    clip_norm: float | None = 1.0
    ema_decay: float = 0.0
    freeze: Sequence[str] = ()
    """Patterns of the weights that get no gradient and no optimizer state."""
    train_only: str | None = None
    """A pattern outside of which every weight is frozen."""

    def trainable(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        frozen = {n for pattern in self.freeze for n in trees.matching("freeze", pattern, names)}
        if self.train_only:
            names = trees.matching("train_only", self.train_only, names)
        if frozen.issuperset(names):
            raise UserError(f"freeze={list(self.freeze)} leaves no weight to train.")
        return [name for name in names if name not in frozen]

    def rate_at(self, step: jax.Array) -> jax.Array:
        """The learning rate of the update that follows `step` completed ones."""
        done = jnp.clip(
            (step - self.warmup_steps) / max(self.num_steps - self.warmup_steps, 1), 0, 1
        )
        remaining: dict[str, Any] = {
            "constant": lambda: 1.0,
            "cosine": lambda: (1 + jnp.cos(jnp.pi * done)) / 2,
            "linear": lambda: 1 - done,
            "wsd": lambda: jnp.minimum(1, (1 - done) / 0.4),
        }
        if self.schedule not in remaining:
            raise unknown("schedule", self.schedule, remaining)
        decay = self.final_lr_fraction + (1 - self.final_lr_fraction) * remaining[self.schedule]()
        return self.learning_rate * jnp.minimum((step + 1) / (self.warmup_steps + 1), 1) * decay

    def direction(self) -> optax.GradientTransformation:
        """The update at a learning rate of 1. The rate follows the run's own step count, so it
        stays right when a step is skipped or the optimizer is replaced."""
        adam = optax.scale_by_adam(self.beta1, self.beta2)
        if self.optimizer == "adamw":
            scale = adam
        elif self.optimizer == "muon":
            scale = optax.partition(
                {"muon": muon.scale_by_muon(self.beta1), "adam": adam}, muon.labels
            )
        elif self.optimizer == "adafactor":
            scale = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
        elif self.optimizer == "sgd":
            scale = optax.trace(self.beta1) if self.beta1 else optax.identity()
        else:
            raise unknown("optimizer", self.optimizer, ["adamw", "muon", "adafactor", "sgd"])
        return optax.chain(scale, optax.add_decayed_weights(self.weight_decay, _matrices))

    def update(
        self, step: jax.Array, params: Named, gradients: Named, state: Any
    ) -> tuple[Named, Any, jax.Array]:
        """Returns the new weights, the new optimizer state and the norm before clipping."""
        norm = optax.tree.norm(gradients)
        if self.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradients)
        direction, state = self.direction().update(gradients, state, params)
        return optax.tree.add_scale(params, -self.rate_at(step), direction), state, norm


def _matrices(params: Named) -> dict[str, bool]:
    return {name: array.ndim >= 2 for name, array in params.items()}
