"""What an MLP does between its projections."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..core.errors import unknown
from .cpu import matmul as cpu_matmul
from .cpu import rows as cpu

Activation = str | Callable[[jax.Array], jax.Array]
"""A name from the table below, or a function."""

# Each is x * sigmoid(a * x + b * x**3). GELU's tanh, written so, is faster on the CPU.
_SELF_GATED = {
    "silu": (1.0, 0.0),
    "gelu_tanh": ((8 / math.pi) ** 0.5, 0.044715 * (8 / math.pi) ** 0.5),
}
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: (0.5 * x * (1 + jax.lax.erf(jnp.float32(x) * 0.5**0.5))).astype(x.dtype),
    "gelu_tanh": lambda x: x * jax.nn.sigmoid(x * (1 + 0.044715 * x * x) * (8 / math.pi) ** 0.5),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def activate(activation: Activation, x: jax.Array, factor: jax.Array | None = None) -> jax.Array:
    """A gated MLP multiplies the result by a second projection, the `factor`."""
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        raise unknown("activation", activation, _ACTIVATIONS)
    if isinstance(activation, str) and activation in _SELF_GATED and cpu_matmul.takes(x):
        return cpu.self_gated(_SELF_GATED[activation], *jax.tree.map(jnp.float32, (x, factor)))
    return _reference(
        _ACTIVATIONS[activation] if isinstance(activation, str) else activation, x, factor
    )


# Recomputing this in the backward pass is cheaper than storing its parts.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(0,))
def _reference(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, factor: jax.Array | None
) -> jax.Array:
    return function(x) if factor is None else function(x) * factor
