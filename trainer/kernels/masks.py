"""What a position attends to, for every form of attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

FUSED = "fused attention"
"""Names a fused kernel's results, which `remat=dots` keeps."""


class AttentionMask(NamedTuple):
    """What a position attends to: the last `window` of its own segment, itself included."""

    segment_ids: jax.Array | None = None
    window: int | None = None
    causal: bool = True
    prefix: Any = None
    """Further keys and values, each [length, kv_heads, head_dim], that all positions see."""
    bias: jax.Array | None = None
    """[heads, 2n - 1]: what is added to a score, for each distance from 1 - n to n - 1."""
    softcap: float | None = None
    """Bounds the scores smoothly, before the bias."""
    sinks: jax.Array | None = None
    """[heads]: one more score in each softmax, unscaled, whose value is zero."""
    key_segment_ids: jax.Array | None = None
    """For keys from rows of their own, in which each segment has the id of its queries."""

    def capped(self, scores: jax.Array) -> jax.Array:
        return self.softcap * jnp.tanh(scores / self.softcap) if self.softcap else scores

    def bias_at(self, distance: jax.Array) -> jax.Array:
        """[heads, *distance.shape]."""
        assert self.bias is not None
        return jnp.take(self.bias, distance + self.bias.shape[1] // 2, axis=1, mode="clip")

    def beyond_fused_kernels(self, takes_bias: bool = False) -> str | None:
        if self.key_segment_ids is not None:
            return "it is cross-attention"
        if self.prefix or (self.bias is not None and not takes_bias):
            return "it has a learned prefix" if self.prefix else "it has a position bias"
        return "it has a window but is not causal" if self.window and not self.causal else None
