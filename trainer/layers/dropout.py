"""Dropout with a key for each row, so that masks do not depend on devices or microbatches."""

import jax
import jax.numpy as jnp


def fold(row_keys: jax.Array | None, number: int | jax.Array) -> jax.Array | None:
    if row_keys is None:
        return None
    return jax.vmap(jax.random.fold_in, (0, None))(row_keys, number)


def dropout(x: jax.Array, rate: float, row_keys: jax.Array | None) -> jax.Array:
    """Does nothing without keys, which only training supplies."""
    if row_keys is None or not rate:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(row_keys)
    return jnp.where(keep, x / (1 - rate), 0)
