"""Symmetric int8 quantization, for weights and the KV cache."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from ..core import hardware
from .products import product, product_in_place

_LEVELS = 127
_MOST_ROWS_FOR_INTEGER_PRODUCT = 32
_MOST_ROWS_READ_IN_PLACE = 8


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
        """With few rows on the CPU, widening the matrix would cost more than the product. The
        activations become integers instead, of about 15 bits: 8 are too coarse."""
        if not hardware.on_cpu() or len(rows) > _MOST_ROWS_FOR_INTEGER_PRODUCT:
            return product("ni,oi->no", rows, self.values.astype(dtype), dtype) * self.scale
        multiply = _read_in_place if len(rows) <= _MOST_ROWS_READ_IN_PLACE else _repacked
        return multiply(rows, self.values) * self.scale


def _read_in_place(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each row as int16, with steps coarse enough that its sum fits in 32 bits."""
    size = jnp.abs(rows)
    fits_the_sum = size.sum(-1, keepdims=True) * (_LEVELS / 2**30)
    step = jnp.maximum(size.max(-1, keepdims=True) / (2**15 - 1), fits_the_sum) + 1e-30
    return product_in_place(jnp.round(rows / step).astype(jnp.int16), matrix, jnp.int32) * step


def _repacked(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """XLA's int8 product, which copies the matrix first. A row is a value and its remainder."""
    step = scale_for(jnp.abs(rows).max(-1, keepdims=True))
    fine_step = step / (2 * _LEVELS)
    coarse = quantize(rows, step)
    both = jnp.concatenate([coarse, quantize(rows - coarse * step, fine_step)])
    sums = jnp.einsum("ni,oi->no", both, matrix, preferred_element_type=jnp.int32)
    return sums[: len(rows)] * step + sums[len(rows) :] * fine_step
