"""Attention sinks, for kernels that know nothing of them but report each softmax's denominator.

A sink is one more score in a head's softmax, with a value of zero. Given the results that count it,
such a kernel's backward pass is right as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp


def with_sinks(out: jax.Array, log_totals: jax.Array, sinks: Any) -> tuple[jax.Array, jax.Array]:
    """`out` is [batch, time, heads, size], `log_totals` [batch, heads, time], `sinks` [heads]."""
    if sinks is None:
        return out, log_totals
    kept = jax.nn.sigmoid(log_totals - sinks[:, None]).swapaxes(1, 2)[..., None]
    return (out * kept).astype(out.dtype), jnp.logaddexp(log_totals, sinks[:, None])


def sinks_gradient(out: jax.Array, log_totals: jax.Array, sinks: Any, d_out: jax.Array) -> Any:
    """From the results of `with_sinks`."""
    if sinks is None:
        return None
    along = (jnp.float32(out) * d_out).sum(-1).swapaxes(1, 2)
    return -(jnp.exp(sinks[:, None] - log_totals) * along).sum((0, 2)).astype(sinks.dtype)
