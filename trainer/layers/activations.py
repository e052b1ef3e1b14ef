"""What an MLP does between its projections."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..core.errors import unknown

Activation = str | Callable[[jax.Array], jax.Array]
"""A name from the table below, or a function."""


def _gelu_tanh(x: jax.Array) -> jax.Array:
    """The tanh form of GELU, rewritten with a sigmoid, which XLA runs faster on the CPU."""
    return x * jax.nn.sigmoid(x * (1 + 0.044715 * x * x) * (8 / math.pi) ** 0.5)


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": _gelu_tanh,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


# Recomputing this in the backward pass is cheaper than storing its parts.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(0,))
def activate(activation: Activation, first: jax.Array, *gated: jax.Array) -> jax.Array:
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        raise unknown("activation", activation, _ACTIVATIONS)
    function = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
    return math.prod(gated, start=function(first))
