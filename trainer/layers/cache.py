"""How a layer attends, with or without decoding's paged cache."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.errors import UserError
from ..kernels.attention import attention
from ..kernels.masks import AttentionMask
from ..kernels.page_store import Store
from ..kernels.paged_attention import paged_attention, without_nan_values
from .context import Context

CACHE = "cache"


def extend_cache(module: nn.Module, name: str, x: jax.Array, context: Context) -> Store:
    """Writes `x`, [batch, time, heads, size], to the pages that `module` keeps under `name`, and
    returns them. The call also declares them, so that the engine provides the pages."""
    assert context.placement
    if context.options.describing:
        store = Store.empty((x.shape[2], 1, 1, x.shape[3]), "float32", None)
    else:
        store = context.placement.write(module.get_variable(CACHE, name), x)
    module.put_variable(CACHE, name, store)
    return store


def attend(
    module: nn.Module,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    context: Context,
    mask: AttentionMask = AttentionMask(),  # noqa: B008
    scale: float | None = None,
) -> jax.Array:
    """Softmax attention on [batch, time, heads, size]. In decoding, `key` and `value` are those of
    the new tokens, and the earlier ones come from `module`'s cache."""
    dtype, scale = context.options.dtype, scale or query.shape[-1] ** -0.5

    def over_rows(query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
        return attention(query, key, value, mask._replace(segment_ids=segments), scale, dtype)

    if context.sharing:
        return context.sharing.attend(over_rows, query, key, value)
    if context.placement is None:
        return over_rows(query, key, value, context.segment_ids)
    if not mask.causal:
        raise UserError(f"{type(module).__name__} is not causal, so it cannot decode.")
    key, value = without_nan_values(key, value)
    keys = extend_cache(module, "keys", key, context)
    values = extend_cache(module, "values", value, context)
    if context.options.describing:
        return jnp.zeros((*query.shape[:3], value.shape[3]))
    return paged_attention(query, keys, values, context.placement, mask, scale, dtype)
