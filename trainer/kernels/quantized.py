"""Matrices held in few bits: int8 or fp8 with a scale for each row, and int4 in groups."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

LEVELS = 127
_LARGEST_FP8 = 448
_GROUP, _INT4_TOP, _FITTING_ROUNDS = 32, 15, 8


def scale_for(largest: jax.Array, top: float = LEVELS) -> jax.Array:
    """The step that maps `largest` onto `top`; never zero."""
    return jnp.maximum(largest.astype(jnp.float32), 1e-20) / top


def quantize(x: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale), -LEVELS, LEVELS).astype(jnp.int8)


class ScaledMatrix(struct.PyTreeNode):
    """A matrix as int8 or fp8 values, and a scale for each row."""

    values: jax.Array
    """[rows, columns], or a stack of such."""
    scale: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array, precision: str = "int8") -> Self:
        top = LEVELS if precision == "int8" else _LARGEST_FP8
        scale = scale_for(jnp.abs(matrix).max(-1), top)
        if precision == "int8":
            return cls(quantize(matrix, scale[..., None]), scale)
        return cls(jnp.clip(matrix / scale[..., None], -top, top).astype(jnp.float8_e4m3fn), scale)

    def __getitem__(self, rows: jax.Array) -> jax.Array:
        return self.values[rows].astype(jnp.float32) * self.scale[rows][..., None]

    def astype(self, dtype: DTypeLike) -> jax.Array:
        return (self.values.astype(jnp.float32) * self.scale[..., None]).astype(dtype)

    @property
    def precision(self) -> str:
        return "int8" if self.values.dtype == jnp.int8 else "fp8"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class Int4Matrix(struct.PyTreeNode):
    """A matrix in which each group of up to 32 neighbours in a row has 16 evenly spaced levels.
    With the groups' scales and offsets, a weight takes 5 bits."""

    values: jax.Array
    """uint8 [rows, columns / 2], or a stack of such. The low four bits come first."""
    scale: jax.Array
    offset: jax.Array
    """Both are bfloat16 [rows, groups]. A weight is `offset + scale * level`."""

    @classmethod
    def of(cls, matrix: jax.Array) -> Self:
        """Starts from each group's range, and then fits its line by least squares."""
        x = matrix.astype(jnp.float32).reshape(*matrix.shape[:-1], -1, _group(matrix.shape[-1]))

        def levels_of(scale: jax.Array, offset: jax.Array) -> jax.Array:
            steps = (x - offset[..., None]) / jnp.maximum(scale, 1e-30)[..., None]
            return jnp.clip(jnp.round(steps), 0, _INT4_TOP)

        def refit(_: int, line: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            levels = levels_of(*line)
            centred = levels - levels.mean(-1, keepdims=True)
            scale = (centred * x).sum(-1) / jnp.maximum(jnp.square(centred).sum(-1), 1e-6)
            return scale, x.mean(-1) - scale * levels.mean(-1)

        line = jnp.ptp(x, axis=-1) / _INT4_TOP, x.min(-1)
        line = jax.lax.fori_loop(0, _FITTING_ROUNDS, refit, line)
        scale, offset = (jax.lax.reduce_precision(part, 8, 7) for part in line)
        pairs = levels_of(scale, offset).astype(jnp.uint8).reshape(*matrix.shape[:-1], -1, 2)
        values = pairs[..., 0] | (pairs[..., 1] << 4)
        return cls(values, scale.astype(jnp.bfloat16), offset.astype(jnp.bfloat16))

    def astype(self, dtype: DTypeLike) -> jax.Array:
        levels = (self.values[..., None] >> jnp.array([0, 4], jnp.uint8)) & _INT4_TOP
        levels = levels.reshape(*self.scale.shape, -1).astype(jnp.float32)
        return (
            (levels * self.scale[..., None] + self.offset[..., None])
            .reshape(self.shape)
            .astype(dtype)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], 2 * self.values.shape[-1]


def _group(columns: int) -> int:
    return math.gcd(columns, _GROUP)


Matrix = jax.Array | ScaledMatrix | Int4Matrix


def is_quantized(node: Any) -> bool:
    return isinstance(node, ScaledMatrix | Int4Matrix)


def has_quantized(tree: Any) -> bool:
    return any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized)))


def narrowed(matrix: jax.Array, dtype: str) -> Matrix:
    """`dtype` is a float's name, `int8`, `fp8` or `int4`."""
    if dtype == "int4":  # With groups smaller than 8, int8 takes no more room.
        return Int4Matrix.of(matrix) if _group(matrix.shape[-1]) >= 8 else ScaledMatrix.of(matrix)
    return ScaledMatrix.of(matrix, dtype) if dtype in ("int8", "fp8") else matrix.astype(dtype)


def dequantized(tree: Any) -> Any:
    """With every quantized matrix as float32."""
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if is_quantized(x) else x, tree, is_leaf=is_quantized
    )
