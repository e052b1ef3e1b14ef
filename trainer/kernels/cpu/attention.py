"""Attention on the tile: over whole rows with its gradient, and over pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ...core.arithmetic import cdiv
from ..masks import FUSED, AttentionMask
from ..page_store import Store
from ..sinks import sinks_gradient, with_sinks
from .calls import MAX_HEAD_DIM, MAX_QUERIES, Attention, AttentionGradient, Pool
from .launch import floats, launch
from .matmul import tile_for

MULTIPLE = 1
_NO_WINDOW = 2**30


def obstacle(query: jax.Array, *others: Any) -> str | None:
    """`others` are the values, or the stores of keys and values, and then the mask and dtype."""
    *arrays, mask, _ = others
    sizes = [x.size if isinstance(x, Store) else x.shape[-1] for x in (query, *arrays)]
    heads = len(arrays[0].data) if isinstance(arrays[0], Store) else arrays[0].shape[2]
    if max(sizes) > MAX_HEAD_DIM or query.shape[2] // heads > MAX_QUERIES:
        return f"the CPU's takes heads of up to {MAX_HEAD_DIM}, in groups of {MAX_QUERIES}"
    return mask.beyond_fused_kernels(takes_bias=True)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    arrays = *map(jnp.float32, (query, key, value)), _bias(mask, query.shape[1]), mask.segment_ids
    return _attend(_settings(mask, scale, dtype), mask.sinks, *arrays)


def paged_attention(
    query: jax.Array,
    keys: Store,
    values: Store,
    positions: jax.Array,
    ends: jax.Array,
    table: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    def pool(store: Store) -> Pool:
        _, pages, tokens, size = store.data.shape
        arrays = store.data, store.token_scales, store.channel_scales
        return Pool(
            *arrays, store.data.dtype.itemsize, size, pages * tokens * size, tokens * size, size
        )

    settings = _settings(mask, scale, dtype)
    call = _call(settings, jnp.float32(query), pool(keys), pool(values), len(keys.data))
    starts, ends, table = map(jnp.int32, (positions[:, 0], ends, table))
    pages: Any = {"page_size": keys.data.shape[2], "num_pages": keys.num_pages}
    call = call._replace(starts=starts, ends=ends, table=table, table_width=table.shape[1], **pages)
    call = _with_bias(call, _bias(mask, table.shape[1] * call.page_size))
    if mask.sinks is None:
        return _run(call)[0]
    out, log_totals = _run_with_totals(call)
    is_written = (positions < ends[:, None])[:, None]
    return with_sinks(out, jnp.where(is_written, log_totals, 0), mask.sinks)[0]


def _bias(mask: AttentionMask, length: int) -> jax.Array | None:
    """In the order of the keys, for sequences of up to that length."""
    if mask.bias is None:
        return None
    return jnp.float32(mask.bias_at(jnp.arange(length - 1, -length, -1)))


def _with_bias(call: Attention, bias: jax.Array | None) -> Attention:
    return call if bias is None else call._replace(bias=bias, reach=bias.shape[1] // 2)


def _settings(mask: AttentionMask, scale: float, dtype: str) -> tuple[Any, ...]:
    return mask.causal, mask.window or _NO_WINDOW, float(scale), float(mask.softcap or 0), dtype


def _call(settings: Any, query: jax.Array, keys: Pool, values: Pool, kv_heads: int) -> Attention:
    *masking, dtype = settings
    _, length, heads, _ = query.shape
    out, group = floats(*query.shape[:3], values.size), heads // kv_heads
    block = _even_block(length, MAX_QUERIES // group)
    return Attention(
        tile_for(dtype), query, keys, values, out, length, heads, group, block, *masking
    )


def _even_block(length: int, most: int) -> int:
    return min(most, 2 * cdiv(length, 2 * cdiv(length, most)))


def _run(call: Attention) -> Any:
    tasks = len(call.query) * call.heads // call.group * cdiv(call.length, call.block)
    return launch("attention.attention", tasks, call)


def _run_with_totals(call: Attention) -> tuple[jax.Array, jax.Array]:
    return _run(call._replace(log_totals=floats(len(call.query), call.heads, call.length)))


def _whole_rows(
    settings: Any, query: Any, key: Any, value: Any, bias: Any, segments: Any
) -> Attention:
    def pool(x: jax.Array) -> Pool:
        _, length, heads, size = x.shape
        return Pool(x, None, None, 4, size, size, length * heads * size, heads * size)

    call = _call(settings, query, pool(key), pool(value), key.shape[2])
    return _with_bias(call, bias)._replace(segment_ids=segments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: Any, sinks: Any, *arrays: Any) -> jax.Array:
    if sinks is not None:
        return _forward(settings, sinks, *arrays)[0]
    return _run(_whole_rows(settings, *arrays))[0]


def _forward(settings: Any, sinks: Any, *arrays: Any) -> tuple[jax.Array, Any]:
    out, log_totals = _run_with_totals(_whole_rows(settings, *arrays))
    out, log_totals = (checkpoint_name(x, FUSED) for x in with_sinks(out, log_totals, sinks))
    return out, (arrays, out, log_totals, sinks)


def _backward(settings: Any, saved: Any, outer: jax.Array) -> tuple[Any, ...]:
    arrays, out, log_totals, sinks = saved
    call, (rows, length, heads, size) = _whole_rows(settings, *arrays), arrays[0].shape
    call = call._replace(out=out, log_totals=log_totals, block=_even_block(length, MAX_QUERIES))
    by_group = rows, length, heads // call.group, call.group
    results = floats(*arrays[0].shape), floats(*by_group, size), floats(*by_group, out.shape[3])
    by_row = None if call.bias is None else floats(rows, *call.bias.shape)
    gradient = AttentionGradient(call, outer, *results, by_row)
    d_query, *parts = launch("attention.attention_gradient", rows * heads, gradient)
    d_bias = parts.pop().sum(0) if by_row else None
    d_sinks = sinks_gradient(out, log_totals, sinks, outer)
    return d_sinks, d_query, *(sum(jnp.unstack(part, axis=3)) for part in parts), d_bias, None


_attend.defvjp(_forward, _backward)
