"""Symmetric int8 quantization, for weights and the KV cache."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

LEVELS = 127


def scale_for(largest: jax.Array) -> jax.Array:
    """The step that maps `largest` onto the last level; never zero."""
    return jnp.maximum(largest.astype(jnp.float32), 1e-20) / LEVELS


def quantize(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale), -LEVELS, LEVELS).astype(jnp.int8)


class Int8Matrix(struct.PyTreeNode):
    """A matrix as int8 values and their scales."""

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


def narrowed(matrix: jax.Array, dtype: str) -> jax.Array | Int8Matrix:
    return Int8Matrix.of(matrix) if dtype == "int8" else matrix.astype(dtype)
