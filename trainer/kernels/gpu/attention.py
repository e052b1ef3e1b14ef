"""Attention over whole rows with cuDNN, forward and backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from .. import target
from ..masks import FUSED, AttentionMask
from ..sinks import sinks_gradient, with_sinks
from . import cudnn

MULTIPLE = 2
"""A row's length must be a multiple of this."""
_LONGEST_WHOLE_ROW, _QUERY_BLOCK = 16_384, 8192
_UNEQUAL_SIZES = 192, 128  # Of keys and values, which cuDNN takes on Hopper and later.


def obstacle(query: jax.Array, value: jax.Array, mask: AttentionMask, dtype: str) -> str | None:
    sizes = query.shape[-1], value.shape[-1]
    if sizes == _UNEQUAL_SIZES and target.current().generation >= 9:
        sizes = sizes[1], sizes[1]
    return cudnn.obstacle(*sizes, mask, dtype)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """On one device's rows and heads. cuDNN takes segments as a mask of queries x keys, so a very
    long packed row goes a block of queries at a time, and its memory stays linear."""
    length, segments = query.shape[1], mask.segment_ids
    if segments is None or length <= _LONGEST_WHOLE_ROW:
        call = cudnn.Call(scale, "CAUSAL" if mask.causal else "NO_MASK", mask.window)
        return _attend(call, None, (query, key, value), (segments, segments), mask.sinks)
    call, outputs = cudnn.Call(scale, "NO_MASK"), []
    for start in range(0, length, _QUERY_BLOCK):
        own = slice(start, start + _QUERY_BLOCK)
        first = max(0, start - mask.window) // MULTIPLE * MULTIPLE if mask.window else 0
        seen = slice(first, own.stop if mask.causal else length)
        band = (start - first, mask.window or length) if mask.causal else None
        qkv = query[:, own], key[:, seen], value[:, seen]
        outputs.append(_attend(call, band, qkv, (segments[:, own], segments[:, seen]), mask.sinks))
    return jnp.concatenate(outputs, axis=1)


def _bias(band: tuple[int, int] | None, of_query: Any, of_key: Any) -> jax.Array | None:
    """From the segment ids. `band` is the first query's place among the keys, and the window."""
    if of_query is None:
        return None
    visible = of_query[:, None, :, None] == of_key[:, None, None, :]
    if band:
        distance = band[0] + jnp.arange(of_query.shape[1])[:, None] - jnp.arange(of_key.shape[1])
        visible &= (distance >= 0) & (distance < band[1])
    return jnp.where(visible, 0, cudnn.MASKED).astype(jnp.bfloat16)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(call: cudnn.Call, band: Any, qkv: Any, segments: Any, sinks: Any) -> jax.Array:
    return _forward(call, band, qkv, segments, sinks)[0]


def _forward(
    call: cudnn.Call, band: Any, qkv: Any, segments: Any, sinks: Any
) -> tuple[jax.Array, Any]:
    output, denominators = cudnn.forward(call, qkv, _bias(band, *segments))
    results = with_sinks(output, denominators, sinks)
    output, denominators = (checkpoint_name(x, FUSED) for x in results)
    return output, (qkv, segments, sinks, denominators, output)


def _backward(call: cudnn.Call, band: Any, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    qkv, segments, sinks, denominators, output = saved
    if band:  # Or the compiler would keep every block's mask from the forward pass.
        segments, gradient = jax.lax.optimization_barrier((segments, gradient))
    d_qkv = cudnn.backward(call, qkv, _bias(band, *segments), denominators, output, gradient)
    return tuple(d_qkv), None, sinks_gradient(output, denominators, sinks, gradient)


_attend.defvjp(_forward, _backward)
