"""Attention over whole rows, for training and scoring."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ..core.arithmetic import cdiv
from ..core.axes import constrain
from . import target
from .gpu import attention as cudnn
from .matmul import matmul

KEPT = "attention"
"""Names the arrays that the backward pass should not have to compute again."""
_QUERY_BLOCK = 128
_MOST_BLOCKS = 8
_LONGEST_ROW_WITH_KEPT_WEIGHTS = 1024


class AttentionMask(NamedTuple):
    """What a position attends to: the last `window` of its own segment, itself included."""

    segment_ids: jax.Array | None = None
    window: int | None = None
    causal: bool = True
    prefix: Any = None
    """Further keys and values, each [length, kv_heads, head_dim], that all positions see."""
    bias: jax.Array | None = None
    """[heads, 2n - 1]: what is added to a score, for each distance from 1 - n to n - 1."""

    def bias_at(self, distance: jax.Array) -> jax.Array:
        """[heads, *distance.shape]."""
        assert self.bias is not None
        return jnp.take(self.bias, distance + self.bias.shape[1] // 2, axis=1, mode="clip")


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """All are [batch, time, heads, size]. `key` and `value` may have fewer heads, each shared by a
    group of query heads."""
    # A sequence axis splits the heads here, so that each device sees whole rows.
    query, key, value = (
        constrain(x, "batch", None, "whole_length_heads", None) for x in (query, key, value)
    )
    segments, window, causal, prefix, bias = mask
    may_fuse = target.current().has_cudnn_attention and not prefix and bias is None
    if may_fuse and cudnn.fits(query, value, segments is not None, dtype):
        return cudnn.attention(query, key, value, segments, window, causal, scale, dtype)
    return reference(query, key, value, mask, scale, dtype)


def reference(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """Takes the queries a block at a time, so that keys which the block cannot see cost nothing."""
    batch, length, heads, head_dim = query.shape
    kv_heads, window = key.shape[2], mask.window
    query = (query * scale).reshape(batch, length, kv_heads, -1, head_dim)
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    block = cdiv(length, _MOST_BLOCKS * _QUERY_BLOCK) * _QUERY_BLOCK
    is_short = length <= _LONGEST_ROW_WITH_KEPT_WEIGHTS
    name, outputs = KEPT if is_short else "recomputed", []
    for start in range(0, length, block):
        stop = min(start + block, length)
        seen = slice(max(0, start - window + 1) if window else 0, stop if mask.causal else length)
        mix = functools.partial(_mix, key[:, :, seen], value[:, :, seen], seen, mask, dtype, name)
        inputs = query[:, :, start:stop], jnp.arange(start, stop)
        outputs.append(mix(*inputs) if is_short else _in_pieces(mix, *inputs))
    mixed = jnp.concatenate(outputs, axis=2).swapaxes(1, 2).reshape(batch, length, heads, -1)
    return checkpoint_name(mixed, KEPT)


def _mix(
    keys: jax.Array,
    values: jax.Array,
    seen: slice,
    mask: AttentionMask,
    dtype: str,
    name: str,
    query: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """`query` and the result are [batch, kv_heads, positions, group, head_dim]. `name` is what a
    policy of `remat` calls the weights."""
    batch, kv_heads, _, group, head_dim = query.shape
    segment_ids, window, causal, prefix, bias = mask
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
    scores = matmul("bhqd,bhkd->bhqk", queries, keys, dtype)
    if bias is not None:
        added = mask.bias_at(distance).reshape(kv_heads, group, *distance.shape).swapaxes(1, 2)
        added = added.reshape(kv_heads, -1, distance.shape[1])
        scores += jnp.pad(added, ((0, 0), (0, 0), (scores.shape[-1] - added.shape[-1], 0)))
    weights = _softmax(name, jnp.where(visible, scores, -1e30))
    return matmul("bhqk,bhkd->bhqd", weights, values, dtype).reshape(*query.shape[:-1], -1)


def _in_pieces(mix: Callable[..., jax.Array], query: jax.Array, positions: jax.Array) -> jax.Array:
    """One piece's weights exist at a time, and the backward pass computes them again. Memory then
    grows with the length, not with its square."""
    count, spare = len(positions), -len(positions) % _QUERY_BLOCK
    query = jnp.pad(query, ((0, 0), (0, 0), (0, spare), (0, 0), (0, 0)))
    pieces = query.reshape(*query.shape[:2], -1, _QUERY_BLOCK, *query.shape[3:])
    places = jnp.pad(positions, (0, spare), mode="edge").reshape(-1, _QUERY_BLOCK)
    again = jax.checkpoint(lambda piece: mix(*piece), prevent_cse=False)
    mixed = jax.lax.map(again, (jnp.moveaxis(pieces, 2, 0), places))
    return jnp.moveaxis(mixed, 0, 2).reshape(*query.shape[:-1], -1)[:, :, :count]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(name: str, scores: jax.Array) -> jax.Array:
    """Keeps only its result for the backward pass; JAX's own keeps its parts as well."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda name, scores: (checkpoint_name(jax.nn.softmax(scores), name),) * 2,
    lambda name, p, gradient: (p * (gradient - (p * gradient).sum(-1, keepdims=True)),),
)
