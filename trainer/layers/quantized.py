"""Symmetric int8 quantization, for weights and the KV cache."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ..core import hardware
from .products import product

_LEVELS = 127
_MOST_ROWS_FOR_INTEGER_PRODUCT = 32


def scale_for(largest: jax.Array) -> jax.Array:
    """The step that maps `largest` onto the last level; never zero."""
    return jnp.maximum(largest.astype(jnp.float32), 1e-20) / _LEVELS


def quantize(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale), -_LEVELS, _LEVELS).astype(jnp.int8)


class Int8Matrix(struct.PyTreeNode):
    values: jax.Array
    """[out, in], or a stack of such."""
    scale: jax.Array
    """One for each output channel."""

    @classmethod
    def of(cls, matrix: jax.Array) -> Self:
        scale = scale_for(jnp.abs(matrix).max(-1))
        return cls(quantize(matrix, scale[..., None]), scale)

    def __getitem__(self, rows: jax.Array) -> jax.Array:
        return self.values[rows] * self.scale[rows][..., None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def multiply(self, rows: jax.Array, dtype: str) -> jax.Array:
        if not hardware.on_cpu() or len(rows) > _MOST_ROWS_FOR_INTEGER_PRODUCT:
            return product("ni,oi->no", rows, self.values.astype(dtype), dtype) * self.scale
        # With few rows, widening the matrix would cost more than the product. Each activation
        # goes in as two int8 rows, a value and its remainder: one row alone is too coarse.
        step = scale_for(jnp.abs(rows).max(-1, keepdims=True))
        fine_step = step / (2 * _LEVELS)
        coarse = quantize(rows, step)
        both = jnp.concatenate([coarse, quantize(rows - coarse * step, fine_step)])
        sums = jnp.einsum("ni,oi->no", both, self.values, preferred_element_type=jnp.int32)
        return (sums[: len(rows)] * step + sums[len(rows) :] * fine_step) * self.scale
