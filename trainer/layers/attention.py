"""Attention over whole rows, for training and scoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..core import hardware
from .products import product

_QUERY_BLOCK = 128
_MOST_BLOCKS = 8


class Sight(NamedTuple):
    """What a position attends to: the last `window` of its own segment, itself included."""

    segment_ids: jax.Array | None = None
    window: int | None = None
    causal: bool = True
    prefix: Any = None
    """Further keys and values, each [length, kv_heads, head_dim], that all positions see."""


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, sight: Sight, dtype: str
) -> jax.Array:
    """`query` and the result are [batch, time, heads, head_dim]; `key` and `value` may have fewer
    heads, each shared by a group of query heads."""
    length, head_dim = query.shape[1], query.shape[3]
    fits_cudnn = dtype == "bfloat16" and head_dim % 8 == 0 and head_dim <= 128 and length % 64 == 0
    if fits_cudnn and not sight.prefix and hardware.is_ampere_or_later():
        return fused_attention(query, key, value, sight, dtype, "cudnn")
    return blockwise_attention(query, key, value, sight, dtype)


def fused_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    sight: Sight,
    dtype: str,
    implementation: str,
) -> jax.Array:
    segments, window = sight.segment_ids, sight.window
    return jax.nn.dot_product_attention(
        *(x.astype(dtype) for x in (query, key, value)),
        mask=None if segments is None else segments[:, None, :, None] == segments[:, None, None, :],
        is_causal=sight.causal,
        local_window_size=(window - 1, 0) if window else None,
        implementation=implementation,  # type: ignore[call-overload]
    )


def blockwise_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, sight: Sight, dtype: str
) -> jax.Array:
    """Takes the queries a block at a time, so that keys which the block cannot see cost nothing."""
    batch, length, heads, head_dim = query.shape
    kv_heads, (segment_ids, window, causal, prefix) = key.shape[2], sight
    group = heads // kv_heads
    query = (query * head_dim**-0.5).reshape(batch, length, kv_heads, group, head_dim)
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    block = max(_QUERY_BLOCK, -(-length // _MOST_BLOCKS))
    outputs = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        seen = slice(max(0, start - window + 1) if window else 0, stop if causal else length)
        distance = jnp.arange(start, stop)[:, None] - jnp.arange(length)[seen]
        visible = (((distance >= 0) | (not causal)) & (distance < (window or length)))[None]
        if segment_ids is not None:
            visible &= segment_ids[:, start:stop, None] == segment_ids[:, None, seen]
        keys, values = key[:, :, seen], value[:, :, seen]
        if prefix:
            visible = jnp.pad(visible, ((0, 0), (0, 0), (len(prefix[0]), 0)), constant_values=True)
            keys, values = (
                jnp.concatenate([jnp.repeat(first.swapaxes(0, 1)[None], batch, 0), rest], axis=2)
                for first, rest in zip(prefix, (keys, values), strict=True)
            )
        # A group's heads count as further queries, which makes both products plain batched ones.
        visible = jnp.repeat(visible, group, axis=1)[:, None]
        queries = query[:, :, start:stop].reshape(batch, kv_heads, -1, head_dim)
        scores = product("bhqd,bhkd->bhqk", queries, keys, dtype)
        weights = _softmax(jnp.where(visible, scores, -1e30))
        outputs.append(product("bhqk,bhkd->bhqd", weights, values, dtype))
    mixed = jnp.concatenate(outputs, axis=2).reshape(batch, kv_heads, length, group, head_dim)
    return mixed.swapaxes(1, 2).reshape(batch, length, heads, head_dim)


@jax.custom_vjp
def _softmax(scores: jax.Array) -> jax.Array:
    """Keeps only its result for the backward pass; JAX's own keeps its parts as well."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda scores: (jax.nn.softmax(scores),) * 2,
    lambda p, gradient: (p * (gradient - (p * gradient).sum(-1, keepdims=True)),),
)
