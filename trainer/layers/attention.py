"""Attention over whole rows, for training and scoring."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ..core import hardware
from ..core.axes import constrain
from .products import product

KEPT = "attention"
"""Names the arrays that the backward pass should not have to compute again."""
_QUERY_BLOCK = 128
_MOST_BLOCKS = 8
_LONGEST_ROW_WITH_KEPT_WEIGHTS = 1024
_LONGEST_ROW_WITH_DENSE_MASK = 4096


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
    # cuDNN takes segments as a mask of length x length.
    fits_cudnn &= sight.segment_ids is None or length <= _LONGEST_ROW_WITH_DENSE_MASK
    # A sequence axis splits the heads here, so that each device sees whole rows.
    query, key, value = (
        constrain(x, "batch", None, "whole_length_heads", None) for x in (query, key, value)
    )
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
    kv_heads, window = key.shape[2], sight.window
    query = (query * head_dim**-0.5).reshape(batch, length, kv_heads, -1, head_dim)
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    block = -(-length // (_MOST_BLOCKS * _QUERY_BLOCK)) * _QUERY_BLOCK
    is_short = length <= _LONGEST_ROW_WITH_KEPT_WEIGHTS
    name, outputs = KEPT if is_short else "recomputed", []
    for start in range(0, length, block):
        stop = min(start + block, length)
        seen = slice(max(0, start - window + 1) if window else 0, stop if sight.causal else length)
        mix = functools.partial(_mix, key[:, :, seen], value[:, :, seen], seen, sight, dtype, name)
        inputs = query[:, :, start:stop], jnp.arange(start, stop)
        outputs.append(mix(*inputs) if is_short else _in_pieces(mix, *inputs))
    mixed = jnp.concatenate(outputs, axis=2).swapaxes(1, 2).reshape(batch, length, heads, head_dim)
    return checkpoint_name(mixed, KEPT)


def _mix(
    keys: jax.Array,
    values: jax.Array,
    seen: slice,
    sight: Sight,
    dtype: str,
    name: str,
    query: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """`query` and the result are [batch, kv_heads, positions, group, head_dim]. `name` is what a
    policy of `remat` calls the weights."""
    batch, kv_heads, _, group, head_dim = query.shape
    segment_ids, window, causal, prefix = sight
    distance = positions[:, None] - jnp.arange(seen.start, seen.stop)
    visible = (((distance >= 0) | (not causal)) & (distance < (window or 2**30)))[None]
    if segment_ids is not None:
        visible &= jnp.take(segment_ids, positions, axis=1)[..., None] == segment_ids[:, None, seen]
    if prefix:
        visible = jnp.pad(visible, ((0, 0), (0, 0), (len(prefix[0]), 0)), constant_values=True)
        keys, values = (
            jnp.concatenate([jnp.repeat(first.swapaxes(0, 1)[None], batch, 0), rest], axis=2)
            for first, rest in zip(prefix, (keys, values), strict=True)
        )
    # A group's heads count as further queries, which makes both products plain batched ones.
    visible = jnp.repeat(visible, group, axis=1)[:, None]
    queries = query.reshape(batch, kv_heads, -1, head_dim)
    # A sequence axis that does not divide the heads splits these queries instead.
    queries = constrain(queries, "batch", "whole_length_heads", "length", None)
    scores = product("bhqd,bhkd->bhqk", queries, keys, dtype)
    weights = _softmax(name, jnp.where(visible, scores, -1e30))
    return product("bhqk,bhkd->bhqd", weights, values, dtype).reshape(query.shape)


def _in_pieces(mix: Callable[..., jax.Array], query: jax.Array, positions: jax.Array) -> jax.Array:
    """One piece's weights exist at a time, and the backward pass computes them again. Memory then
    grows with the length, not with its square."""
    count, spare = len(positions), -len(positions) % _QUERY_BLOCK
    query = jnp.pad(query, ((0, 0), (0, 0), (0, spare), (0, 0), (0, 0)))
    pieces = query.reshape(*query.shape[:2], -1, _QUERY_BLOCK, *query.shape[3:])
    places = jnp.pad(positions, (0, spare), mode="edge").reshape(-1, _QUERY_BLOCK)
    again = jax.checkpoint(lambda piece: mix(*piece), prevent_cse=False)
    mixed = jax.lax.map(again, (jnp.moveaxis(pieces, 2, 0), places))
    return jnp.moveaxis(mixed, 0, 2).reshape(query.shape)[:, :, :count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(name: str, scores: jax.Array) -> jax.Array:
    """Keeps only its result for the backward pass; JAX's own keeps its parts as well."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda name, scores: (checkpoint_name(jax.nn.softmax(scores), name),) * 2,
    lambda name, p, gradient: (p * (gradient - (p * gradient).sum(-1, keepdims=True)),),
)
