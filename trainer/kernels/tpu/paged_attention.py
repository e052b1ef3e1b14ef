"""JAX's paged attention for TPUs, which reads pages where they lie, for one token a row."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..masks import AttentionMask
from ..page_store import Store

_TOKENS_IN_A_BLOCK = 512


def obstacle(
    query: jax.Array, keys: Store, values: Store, mask: AttentionMask, dtype: str
) -> str | None:
    if keys.data.dtype != jnp.bfloat16 or dtype != "bfloat16":
        return "the TPU's needs bfloat16 as dtype and kv_cache_dtype"
    if keys.size % 128 or values.size != keys.size or keys.data.shape[2] % 16:
        return "the TPU's needs a head size that is a multiple of 128, and a page_size of 16"
    if mask.window or mask.sinks is not None or values is keys:
        return "the TPU's takes no window, no sinks and no latent cache"
    return mask.beyond_fused_kernels()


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
    """On one device's heads."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    keys, values = key_store.data, value_store.data
    pages = math.gcd(table.shape[1], max(1, _TOKENS_IN_A_BLOCK // keys.shape[2]))
    scaled = (query[:, 0].astype(jnp.float32) * scale).astype(query.dtype)
    lengths = jnp.maximum(ends, 1)
    settings: Any = {"pages_per_compute_block": pages, "attn_logits_soft_cap": mask.softcap}
    return paged_attention(scaled, keys, values, lengths, table, **settings)[:, None]
