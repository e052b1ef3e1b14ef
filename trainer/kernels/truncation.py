"""The cut-offs of sampling, on one row of probabilities that need not add up to 1."""

from typing import Any

import jax
import jax.numpy as jnp


def keep_top_k(probs: jax.Array, count: Any) -> jax.Array:
    return _keep_top(probs, jnp.ones_like(probs), count)


def keep_top_p(probs: jax.Array, share: Any) -> jax.Array:
    return _keep_top(probs, probs, share * probs.sum())


def _keep_top(probs: jax.Array, amounts: jax.Array, needed: jax.Array) -> jax.Array:
    """Keeps the fewest largest `probs`, with their ties, whose `amounts` add up to `needed`.

    Floats from 0 to 1 order as their bits do, so the threshold is found bit by bit, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - index))
        amount = jnp.where(bits >= higher, amounts, 0).sum()
        return jnp.where((amount >= needed) & (amount > 0), higher, threshold)

    return jnp.where(bits >= jax.lax.fori_loop(0, 30, try_bit, 0), probs, 0)
