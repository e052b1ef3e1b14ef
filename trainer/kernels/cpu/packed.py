"""A weight matrix, laid out once in the order in which the tile reads it."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from ..quantized import ScaledMatrix
from .calls import Layout
from .tiles import InstructionSet, Tile

_BITS = {"float32": jnp.float32, "bfloat16": jnp.uint16, "int8": jnp.int8}


class PackedMatrix(struct.PyTreeNode):
    """A matrix [out, in], or a stack of such, for decoding. It takes no gradient."""

    values: jax.Array
    """[..., blocks of the depth, panels, steps, width, elements in a step]. bfloat16 is held as
    its bits, since XLA would widen the whole table to look a row up."""
    scale: jax.Array | None
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)

    @classmethod
    def of(cls, matrix: jax.Array | ScaledMatrix, cpu: InstructionSet) -> Self:
        x, scale = (
            (matrix.values, matrix.scale) if isinstance(matrix, ScaledMatrix) else (matrix, None)
        )
        *stack, columns, depth = x.shape
        tile, dtype = Tile.of(cpu, "float32", x.dtype.name), x.dtype.name
        block = tile.block_depth(depth)
        spare = [(0, 0)] * len(stack) + [(0, -columns % tile.width), (0, -depth % block)]
        x = jnp.pad(jax.lax.bitcast_convert_type(x, _BITS[dtype]), spare)
        x = x.reshape(
            *stack, -1, tile.width, x.shape[-1] // block, block // tile.per_step, tile.per_step
        )
        return cls(jnp.einsum("...pwbse->...bpswe", x), scale, matrix.shape, dtype)

    def stored(self) -> tuple[jax.Array, Layout]:
        blocks, _, steps, _, each = self.values.shape[-5:]
        size, item = math.prod(self.values.shape[-5:]), self.values.dtype.itemsize
        return self.values, Layout(steps * each, item, 0, size, size // blocks)

    def __getitem__(self, rows: jax.Array) -> jax.Array:
        steps, width, each = self.values.shape[2:]
        rows = jnp.clip(rows, 0, self.shape[0] - 1)[..., None]
        block, place = jnp.divmod(jnp.arange(self.shape[1]), steps * each)
        index = block, rows // width, place // each, rows % width, place % each
        return self._widened(self.values.at[index].get(mode="promise_in_bounds"), rows[..., 0])

    def astype(self, dtype: DTypeLike) -> jax.Array:
        x = jnp.einsum("...bpswe->...pwbse", self.values)
        x = x.reshape(*self.shape[:-2], -1, math.prod(x.shape[-3:]))
        return self._widened(x[..., : self.shape[-2], : self.shape[-1]], ...).astype(dtype)

    def _widened(self, bits: jax.Array, rows: Any) -> jax.Array:
        x = jax.lax.bitcast_convert_type(bits, self.dtype).astype(jnp.float32)
        return x if self.scale is None else x * self.scale[rows][..., None]


def has_packed(tree: Any) -> bool:
    def is_packed(node: Any) -> bool:
        return isinstance(node, PackedMatrix)

    return any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))
