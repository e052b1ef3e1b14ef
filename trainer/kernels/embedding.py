"""Looks rows up in a table that may be split among devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes
from . import tuning
from .quantized import is_quantized


def look_up(table: Any, indices: jax.Array, axis: str | None, dtype: str) -> jax.Array:
    """float32 [batch, time, width]. `axis` names the table's rows. Each device gathers whole rows
    first; the compiler would otherwise replicate the whole batch."""
    if is_quantized(table) or tuning.transfer_dtype(dtype) == "float32" or not axes.open_axes():
        whole = jax.tree.map(lambda part: axes.constrain(part, axis, "embed"), table)
        return whole[indices].astype(jnp.float32)
    rows = axes.spec_of(table.shape, axis, "embed")
    parts = tuple(jax.tree.leaves(tuple(rows)[:1]))
    tokens = axes.spec_of(indices.shape, "batch", "length")

    def on_own_rows(table: jax.Array, first: jax.Array, indices: jax.Array) -> jax.Array:
        # The table and its gradient travel in `dtype`, but that gradient is summed in float32.
        own = (indices - first[0]).astype(jnp.uint32)
        found = table.astype(jnp.float32).at[own].get(mode="fill", fill_value=0)
        return found.astype(dtype)[None]

    batch, length = (*tokens, None, None)[:2]
    width = tuple(rows)[1] if len(rows) > 1 else None
    inputs = rows, PartitionSpec(parts), tokens
    shares = axes.per_shard(on_own_rows, inputs, PartitionSpec(parts, batch, length, width))
    table = tuning.weight_for_transfer(table, dtype, axis, "embed")
    found = shares(table, jnp.arange(len(table)), indices)
    return jax.lax.reduce_sum(found, [0]).astype(jnp.float32)
