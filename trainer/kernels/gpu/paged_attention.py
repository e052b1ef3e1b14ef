"""Attention over pages with cuDNN, which reads them where they lie."""

import jax
import jax.numpy as jnp

from ...core.arithmetic import cdiv
from ..masks import AttentionMask
from ..page_store import Store
from ..sinks import with_sinks
from . import cudnn


def obstacle(
    query: jax.Array, keys: Store, values: Store, mask: AttentionMask, dtype: str
) -> str | None:
    page_size = keys.data.shape[2]
    if keys.data.dtype != jnp.bfloat16 and dtype == "bfloat16":
        return "cuDNN needs kv_cache_dtype=bfloat16"
    if page_size & (page_size - 1):
        return "cuDNN needs a page_size that is a power of two"
    if values is keys:
        return "cuDNN needs keys and values apart, and a latent cache serves as both"
    return cudnn.obstacle(keys.size, values.size, mask, dtype)


def paged_attention(
    query: jax.Array,
    key_store: Store,
    value_store: Store,
    positions: jax.Array,
    ends: jax.Array,
    table: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """On one device's heads. Over pages cuDNN takes no mask but a length, so it gets the keys that
    all of a row's queries see. The few at either edge are gathered, and the two are merged."""
    keys, values, window = key_store.data, value_store.data, mask.window
    length, page_size = query.shape[1], keys.shape[2]
    query = query.reshape(*query.shape[:2], len(keys), -1, query.shape[3])
    start = positions[:, 0]
    first_page = cdiv(jnp.maximum(start + length - window, 0), page_size) if window else 0 * start
    count = start + 1 - first_page * page_size
    shifted = jnp.minimum(first_page[:, None] + jnp.arange(table.shape[1]), table.shape[1] - 1)
    own_pages = jnp.take_along_axis(table, shifted, axis=1) if window else table
    mixed, log_total = _whole_pages(query, keys, values, own_pages, jnp.maximum(count, 1), scale)
    if length > 1 or window:
        edges = start[:, None] + jnp.arange(1, length)
        is_edge = edges < ends[:, None]
        if window:
            oldest = start[:, None] - window + 1 + jnp.arange(length + page_size)
            stop = jnp.minimum(first_page * page_size, start + 1)[:, None]
            edges = jnp.concatenate([oldest, edges], axis=1)
            is_edge = jnp.concatenate([(oldest >= 0) & (oldest < stop), is_edge], axis=1)
        page, offset = jnp.divmod(jnp.where(is_edge, edges, 0), page_size)
        key, value = (x[:, jnp.take_along_axis(table, page, 1), offset] for x in (keys, values))
        distance = positions[..., None] - edges[:, None]
        visible = is_edge[:, None] & (distance >= 0) & (distance < (window or 2**30))
        scores = jnp.einsum("rthgd,hrkd->rthgk", query, key, preferred_element_type="f4") * scale
        scores = jnp.where(visible[:, :, None, None], scores, -1e30)
        has_pages = (count > 0)[:, None, None, None, None]
        scores = jnp.concatenate([jnp.where(has_pages, log_total, -1e30), scores], -1)
        probs, log_total = jax.nn.softmax(scores), jax.nn.logsumexp(scores, -1, keepdims=True)
        near = probs[..., 1:].astype(value.dtype), value
        mixed = jnp.where(has_pages, mixed, 0) * probs[..., :1]
        mixed += jnp.einsum("rthgk,hrkd->rthgd", *near, preferred_element_type="f4")
    mixed = mixed.reshape(*query.shape[:2], -1, query.shape[-1])
    log_total = log_total.reshape(mixed.shape[:3]).swapaxes(1, 2)
    return with_sinks(mixed, log_total, mask.sinks)[0].astype(query.dtype)


def _whole_pages(
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    counts: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """`query` is [rows, time, kv_heads, group, size]. cuDNN wants the heads inside the pages, so
    each key-value head counts as a row, with pages of its own."""
    rows, length, kv_heads, group, size = query.shape
    pools = [pool.reshape(-1, pool.shape[2], 1, size) for pool in (keys, values)]
    table = table[:, None] + keys.shape[1] * jnp.arange(kv_heads)[:, None]
    counts = jnp.repeat(counts, kv_heads)
    mixed, log_total = cudnn.forward(
        cudnn.Call(scale, "PADDING"),
        (query.swapaxes(1, 2).reshape(-1, length, group, size), *pools),
        lengths=(jnp.full_like(counts, length), counts),
        table=table.reshape(rows * kv_heads, 1, -1, 1),
    )
    log_total = log_total.reshape(rows, kv_heads, group, length, 1).transpose(0, 3, 1, 2, 4)
    return mixed.reshape(rows, kv_heads, length, group, size).swapaxes(1, 2), log_total
