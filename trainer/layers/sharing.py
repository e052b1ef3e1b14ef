"""Attention in rows where several answers follow one copy of their prompt.

Only attention mixes tokens. So it alone sees each answer after a copy of the prompt, and runs any
kernel, window or bias as it would on plain rows. Every other layer computes the prompt once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Sharing(NamedTuple):
    """How a row with shared prompts unfolds into a longer one of whole sequences."""

    sources: Any
    """[batch, unfolded time]: the token of the row that stands in each place."""
    segment_ids: Any
    """[batch, unfolded time]: one for each sequence, and others for the padding."""
    places: Any
    """[batch, time]: where each token first stands in the unfolded row."""

    def attend(self, attention: Callable[..., jax.Array], *qkv: jax.Array) -> jax.Array:
        """`attention` gets the unfolded queries, keys, values and segment ids."""
        query, key, value = qkv
        # A prompt's later copies give nothing new, so only their keys and values have gradients.
        query = _moved(query, self.sources, self.places)
        key, value = _take(key, self.sources), _take(value, self.sources)
        return _moved(attention(query, key, value, self.segment_ids), self.places, self.sources)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, own: row.at[own].get(mode="promise_in_bounds"))(x, index)


@jax.custom_vjp
def _moved(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """`_take`, where each entry of `x` has a gradient from its place in `inverse` at most. The
    backward pass is then a gather too, which is faster than a scatter."""
    return _take(x, index)


def _moved_back(saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    index, inverse = saved
    is_taken = _take(index, inverse) == jnp.arange(inverse.shape[1])
    return jnp.where(is_taken[..., None, None], _take(gradient, inverse), 0), None, None


_moved.defvjp(lambda x, index, inverse: (_take(x, index), (index, inverse)), _moved_back)
