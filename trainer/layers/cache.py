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


def extend_cache(
    module: nn.Module, name: str, x: jax.Array, context: Context, window: int | None = None
) -> Store:
    """Writes `x`, [batch, time, heads, size], to the pages that `module` keeps under `name`, and
    returns them. The call also declares them, so that the engine provides the pages. With a
    `window`, only so many tokens are kept, in the pages of `context.placement.within(window)`."""
    assert context.placement
    if context.options.describing:
        store = Store.empty((x.shape[2], 1, 1, x.shape[3]), "float32", None).replace(window=window)
    else:
        store = context.placement.within(window).write(module.get_variable(CACHE, name), x)
    module.put_variable(CACHE, name, store)
    return store


def attend(
    module: nn.Module,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array | None,
    context: Context,
    mask: AttentionMask = AttentionMask(),  # noqa: B008
    scale: float | None = None,
) -> jax.Array:
    """Softmax attention on [batch, time, heads, size]. In decoding, `key` and `value` are those of
    the new tokens, and the earlier ones come from `module`'s cache. Without a `value`, the keys
    serve as values too, and are cached once."""
    dtype, scale = context.options.dtype, scale or query.shape[-1] ** -0.5

    def over_rows(query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
        return attention(query, key, value, mask._replace(segment_ids=segments), scale, dtype)

    if context.sharing:
        return context.sharing.attend(over_rows, query, key, key if value is None else value)
    if context.placement is None:
        return over_rows(query, key, key if value is None else value, context.segment_ids)
    if not mask.causal and context.options.describing:  # It declares no cache.
        return jnp.zeros((*query.shape[:3], (key if value is None else value).shape[3]))
    if not mask.causal:
        raise UserError(f"{type(module).__name__} is not causal, so it cannot decode.")
    if value is None:
        keys = values = extend_cache(module, "keys", key, context, mask.window)
    else:
        key, value = without_nan_values(key, value)
        keys = extend_cache(module, "keys", key, context, mask.window)
        values = extend_cache(module, "values", value, context, mask.window)
    if context.options.describing:
        return jnp.zeros((*query.shape[:3], values.size))
    placement = context.placement.within(mask.window)
    return paged_attention(query, keys, values, placement, mask, scale, dtype)
