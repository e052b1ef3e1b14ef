"""From the hidden states of a text to one vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from .linear import Linear

POOLING = r"^pooling\."
"""The weights of a model's pooling, which no loss reaches."""
# A token's weight, from its number in the text, counted from 1, and the text's length.
_WEIGHTS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda number, length: number == 1,
    "mean": lambda number, length: 1 / length,
    "mean_sqrt_len_tokens": lambda number, length: length**-0.5,
    "weightedmean": lambda number, length: 2 * number / (length * (length + 1)),
    "lasttoken": lambda number, length: number == length,
}
MODES = (*_WEIGHTS, "max")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": lambda x: jax.nn.gelu(x, approximate=False),
    "Sigmoid": jax.nn.sigmoid,
}


class Dense(NamedTuple):
    """A linear layer after the pooling."""

    features: int
    use_bias: bool
    activation: str


class Pooling(nn.Module):
    """Joins the results of `modes`, and then takes each of `steps`."""

    modes: tuple[str, ...] = ("mean",)
    steps: tuple[Dense | None, ...] = ()
    """None scales the vector to length 1."""
    kept: int | None = None
    """How many of the last step's dimensions are returned."""
    obstacle: str | None = None
    """Why a published model's vectors cannot be computed."""

    @nn.compact
    def __call__(self, hidden: jax.Array, owners: jax.Array, count: int) -> jax.Array:
        """[batch, count, width]. `owners`, [batch, time], numbers each token's text in its row,
        and is -1 for padding."""
        hidden = jnp.where(owners[..., None] >= 0, jnp.float32(hidden), 0)
        x = jnp.concatenate([_pool(mode, hidden, owners, count) for mode in self.modes], axis=-1)
        for index, step in enumerate(self.steps):
            if step is None:
                x /= jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
            else:
                layer = Linear(step.features, use_bias=step.use_bias, name=f"dense_{index}")
                x = ACTIVATIONS[step.activation](layer(x))
        return x[..., : self.kept]


def _pool(mode: str, hidden: jax.Array, owners: jax.Array, count: int) -> jax.Array:
    owns = jax.nn.one_hot(owners, count)
    lengths = owns.sum(1)[..., None]
    if mode == "max":
        largest = jax.vmap(lambda x, ids: jax.ops.segment_max(x, ids, count))(hidden, owners)
        return jnp.where(lengths > 0, largest, 0)
    weights = owns * _WEIGHTS[mode](owns.cumsum(1), jnp.maximum(lengths.mT, 1))
    return jnp.einsum("btn,btw->bnw", weights, hidden, precision="highest")
