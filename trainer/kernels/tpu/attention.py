"""Splash attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..masks import FUSED, AttentionMask

MULTIPLE = 128
"""A row's length must be a multiple of this."""


def obstacle(query: jax.Array, value: jax.Array, mask: AttentionMask, dtype: str) -> str | None:
    if dtype != "bfloat16":
        return "splash attention needs dtype=bfloat16"
    return mask.beyond_fused_kernels()


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """On one device's rows and heads."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    segments, shape = mask.segment_ids, (length, length)
    visible: Any = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    if mask.window:
        visible = splash.LocalMask(shape, (mask.window - 1, 0), 0)
    block = next(size for size in (512, 256, MULTIPLE) if length % size == 0)
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([visible] * heads),
        block_sizes=splash.BlockSizes(**{f"block_{name}": block for name in sizes}),  # type: ignore[arg-type]
        residual_checkpoint_name=FUSED,
        attn_logits_soft_cap=mask.softcap,
    )
    scaled = (query.astype(jnp.float32) * scale).astype(query.dtype)
    arrays = (x.swapaxes(1, 2) for x in (scaled, key, value))
    ids = None if segments is None else splash.SegmentIds(*[segments.astype(jnp.int32)] * 2)
    return jax.vmap(functools.partial(kernel, sinks=mask.sinks))(*arrays, ids).swapaxes(1, 2)
