"""A layer's keys, or its values, in pages: as floats or as int8."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from . import target
from .cpu import matmul as cpu
from .cpu.launch import untouched_zeros
from .quantized import quantize, scale_for


class Store(struct.PyTreeNode):
    """One cached array of one layer, such as its keys, for all sequences."""

    data: jax.Array
    """[heads, pages, page_size, head_dim]. Heads lead, so gathered pages need no transposing."""
    token_scales: jax.Array | None = None
    """[heads, pages, page_size, 1], for int8 with dynamic scales."""
    channel_scales: jax.Array | None = None
    """[heads, 1, 1, head_dim], for int8 with calibrated scales."""
    window: int | None = struct.field(pytree_node=False, default=None)
    """In a layer's declaration: how many of a sequence's last tokens it reads."""

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: str, channel_scales: jax.Array | None) -> Self:
        if dtype == "int8":
            return cls(_zeros(shape, "int8"), _zeros((*shape[:3], 1), "bfloat16"))
        if dtype == "int8_static":
            return cls(_zeros(shape, "int8"), channel_scales=channel_scales)
        return cls(_zeros(shape, dtype))

    @property
    def num_pages(self) -> int:
        return self.data.shape[1]

    @property
    def size(self) -> int:
        """Of a token's vector in one head."""
        return self.data.shape[3]

    def token_bytes(self, dtype: str) -> int:
        """What a token would take in a store of this shape and that dtype."""
        each = {"float32": 4, "bfloat16": 2}.get(dtype, 1)
        return self.data.shape[0] * (each * self.size + 2 * (dtype == "int8"))

    def map_pages(self, change: Any) -> Self:
        """Applies `change` to each array that has a page axis."""
        data, token_scales = jax.tree.map(change, (self.data, self.token_scales))
        return self.replace(data=data, token_scales=token_scales)

    def write(self, pages: jax.Array, offsets: jax.Array, x: jax.Array) -> Self:
        """`x` is [heads, rows, time, head_dim]. A page outside the pool drops its token."""

        @jax.vmap
        def put(pool: jax.Array, new: jax.Array) -> jax.Array:
            return pool.at[pages, offsets].set(new, mode="drop")

        if self.token_scales is not None:
            scales = scale_for(jnp.abs(x).max(-1, keepdims=True)).astype(jnp.bfloat16)
            data = put(self.data, quantize(x, scales))
            return self.replace(data=data, token_scales=put(self.token_scales, _to_bits(scales)))
        if self.channel_scales is not None:
            return self.replace(data=put(self.data, quantize(x, self.channel_scales)))
        dtype = jnp.bfloat16 if self.data.dtype == jnp.uint16 else self.data.dtype
        return self.replace(data=put(self.data, _to_bits(x.astype(dtype))))

    def read(self, pages: jax.Array) -> jax.Array:
        """[heads, pages.size, page_size, head_dim]."""

        @jax.vmap
        def take(pool: jax.Array) -> jax.Array:
            return _from_bits(pool.at[pages.ravel()].get(mode="promise_in_bounds"))

        if self.token_scales is not None:
            return take(self.data) * take(self.token_scales).astype(jnp.float32)
        if self.channel_scales is not None:
            return take(self.data) * self.channel_scales
        return take(self.data)


def _zeros(shape: tuple[int, ...], dtype: str) -> jax.Array:
    held = "uint16" if dtype == "bfloat16" and target.current().is_cpu else dtype
    return untouched_zeros(shape, held) if cpu.takes() else jnp.zeros(shape, held)


# XLA on the CPU would widen a whole bfloat16 pool to update it, so its bits are stored instead.
def _to_bits(x: jax.Array) -> jax.Array:
    as_bits = x.dtype == jnp.bfloat16 and target.current().is_cpu
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if as_bits else x


def _from_bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
