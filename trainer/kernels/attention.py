"""Attention over whole rows, for training and scoring."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.arithmetic import cdiv
from ..core.axes import constrain
from . import target, tuning
from .cpu import attention as cpu
from .gpu import attention as gpu
from .masks import AttentionMask
from .matmul import matmul
from .tpu import attention as tpu

_BY_HEADS = "batch", None, "whole_length_heads", None
_QUERY_BLOCK = 128
_MAX_BLOCKS = 8
_LONGEST_ROW_WITH_KEPT_WEIGHTS = 1024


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
    forms = {"cpu": cpu, "gpu": gpu, "tpu": tpu}
    form = target.fused_form("attention", forms, query, value, mask, dtype)
    if form:
        return _on_each_device(form, query, key, value, mask, scale, dtype)
    # A sequence axis splits the heads here, so that each device sees whole rows.
    query, key, value = (constrain(x, *_BY_HEADS) for x in (query, key, value))
    return reference(query, key, value, mask, scale, dtype)


def _on_each_device(
    form: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """Each device takes whole rows and some heads. Key-value heads that are too few to share out
    are repeated. Padding that the kernel needs is a segment apart."""
    spec = axes.spec_of(query.shape, *_BY_HEADS)
    parts = axes.shards_of(spec, 2)
    repeats = parts // math.gcd(parts, key.shape[2])
    query, key, value = (tuning.for_transfer(x, dtype) for x in (query, key, value))
    key, value = (jnp.repeat(x, repeats, axis=2) for x in (key, value))

    length, segments = query.shape[1], mask.segment_ids
    spare = [(0, 0), (0, -length % form.MULTIPLE)]
    if segments is not None or (spare[1][1] and not mask.causal):
        segments = jnp.broadcast_to(0 if segments is None else segments, query.shape[:2])
        segments = jnp.pad(segments.astype(jnp.int32), spare, constant_values=-1)

    def run(*arrays: Any) -> jax.Array:
        qkv = (jnp.pad(x, [*spare, (0, 0), (0, 0)]) for x in arrays[:3])
        own = mask._replace(segment_ids=arrays[3], sinks=arrays[4], bias=arrays[5])
        return form.attention(*qkv, own, scale, dtype)[:, :length]

    by_rows, by_heads = PartitionSpec(*tuple(spec)[:1]), PartitionSpec(*tuple(spec)[2:3])
    inputs = spec, spec, spec, by_rows, by_heads, by_heads
    return axes.per_device(run, inputs, spec)(query, key, value, segments, mask.sinks, mask.bias)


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
    block = cdiv(length, _MAX_BLOCKS * _QUERY_BLOCK) * _QUERY_BLOCK
    is_short = length <= _LONGEST_ROW_WITH_KEPT_WEIGHTS
    outputs = []
    for start in range(0, length, block):
        stop = min(start + block, length)
        first = max(0, start - window + 1) if window else 0
        seen = slice(first, stop if mask.causal else key.shape[2])
        mix = functools.partial(_mix, key[:, :, seen], value[:, :, seen], seen, mask, dtype)
        inputs = query[:, :, start:stop], jnp.arange(start, stop)
        outputs.append(mix(*inputs) if is_short else _in_pieces(mix, *inputs))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2).reshape(batch, length, heads, -1)


def _mix(
    keys: jax.Array,
    values: jax.Array,
    seen: slice,
    mask: AttentionMask,
    dtype: str,
    query: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """`query` and the result are [batch, kv_heads, positions, group, head_dim]."""
    batch, kv_heads, _, group, head_dim = query.shape
    segment_ids, window, causal, prefix = mask.segment_ids, mask.window, mask.causal, mask.prefix
    distance = positions[:, None] - jnp.arange(seen.start, seen.stop)
    visible = (((distance >= 0) | (not causal)) & (distance < (window or 2**30)))[None]
    if segment_ids is not None:
        of_keys = segment_ids if mask.key_segment_ids is None else mask.key_segment_ids
        visible &= jnp.take(segment_ids, positions, axis=1)[..., None] == of_keys[:, None, seen]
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
    scores = mask.capped(matmul("bhqd,bhkd->bhqk", queries, keys, dtype))
    if mask.bias is not None:
        added = mask.bias_at(distance).reshape(kv_heads, group, *distance.shape).swapaxes(1, 2)
        added = added.reshape(kv_heads, -1, distance.shape[1])
        scores += jnp.pad(added, ((0, 0), (0, 0), (scores.shape[-1] - added.shape[-1], 0)))
    scores = jnp.where(visible, scores, -1e30)
    if mask.sinks is None:
        weights = _softmax(scores)
    else:
        sinks = jnp.tile(mask.sinks.reshape(kv_heads, group, 1), (batch, 1, len(positions), 1))
        weights = _softmax(jnp.concatenate([scores, sinks], axis=-1))[..., :-1]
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


@jax.custom_vjp
def _softmax(scores: jax.Array) -> jax.Array:
    """Keeps only its result for the backward pass; JAX's own keeps its parts as well."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda scores: (jax.nn.softmax(scores),) * 2,
    lambda p, gradient: (p * (gradient - (p * gradient).sum(-1, keepdims=True)),),
)
