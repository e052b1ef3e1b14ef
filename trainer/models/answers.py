"""From values for each token to values for each answer, in rows that hold several examples."""

import jax
import jax.numpy as jnp

from ..core.protocols import Batch


def sum_by_answer(values: jax.Array, batch: Batch) -> jax.Array:
    """Adds `values`, [batch, time, ...], over the scored tokens of each answer. The result is
    [batch, examples, answers, ...], as `batch["lengths"]` is."""
    rows, examples, answers = batch["lengths"].shape
    slots = jnp.where(batch["weights"] != 0, batch["answer_ids"], -1)
    owns = jax.nn.one_hot(slots, examples * answers, dtype=values.dtype)
    # A product adds in a fixed order. On a GPU, a scatter would not.
    sums = jnp.einsum("bta,bt...->ba...", owns, values, precision="highest")
    return sums.reshape(rows, examples, answers, *values.shape[2:])
