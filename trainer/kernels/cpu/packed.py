"""Weight matrices, laid out once in the order in which the tile reads them."""

import collections
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from ...core.arithmetic import cdiv
from ..quantized import ScaledMatrix
from .calls import Layout
from .tiles import InstructionSet, Tile

# bfloat16 is held as its bits, since XLA would widen the whole table to look a row up.
_BITS = {"float32": jnp.float32, "bfloat16": jnp.uint16, "int8": jnp.int8}


class PackedMatrix(struct.PyTreeNode):
    """A matrix [out, in], or a stack of such, for decoding. It takes no gradient."""

    values: Any
    scale: Any
    """Both are flat, and may hold other matrices too. Only int8 has scales."""
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)
    order: tuple[int, ...] = struct.field(pytree_node=False)
    """The sizes in which a matrix lies: blocks of the depth, panels, steps, width, and a step."""
    starts: tuple[int, int] = struct.field(pytree_node=False, default=(0, 0))
    """In `values` and in `scale`."""

    @classmethod
    def of(cls, matrix: jax.Array | ScaledMatrix, cpu: InstructionSet) -> Self:
        x = matrix.values if isinstance(matrix, ScaledMatrix) else matrix
        scale = matrix.scale.ravel() if isinstance(matrix, ScaledMatrix) else None
        (columns, depth), dtype = x.shape[-2:], x.dtype.name
        tile = Tile.of(cpu, "float32", dtype)
        block, width, each = tile.block_depth(depth), tile.width, tile.per_step
        x = jax.lax.bitcast_convert_type(x, _BITS[dtype]).reshape(-1, columns, depth)
        x = jnp.pad(x, [(0, 0), (0, -columns % width), (0, -depth % block)])
        x = x.reshape(len(x), -1, width, cdiv(depth, block), block // each, each)
        x = jnp.einsum("gpwbse->gbpswe", x)
        return cls(x.ravel(), scale, matrix.shape, dtype, x.shape[1:])

    @property
    def layout(self) -> Layout:
        blocks, _, steps, _, each = self.order
        size, item = math.prod(self.order), self.values.dtype.itemsize
        return Layout(steps * each, item, False, size, size // blocks, self.starts[0])

    def __getitem__(self, rows: Any) -> jax.Array:
        """Rows in float32. Those of a stack are numbered through."""
        _, panels, steps, width, each = self.order
        rows = jnp.clip(rows, 0, math.prod(self.shape[:-1]) - 1)[..., None]
        group, row = jnp.divmod(rows, self.shape[-2])
        block, place = jnp.divmod(jnp.arange(self.shape[-1]), steps * each)
        step = (block * panels + row // width) * steps + place // each
        index = group * math.prod(self.order) + (step * width + row % width) * each + place % each
        bits = self.values.at[self.starts[0] + index].get(mode="promise_in_bounds")
        x = jax.lax.bitcast_convert_type(bits, self.dtype).astype(jnp.float32)
        return x if self.scale is None else x * self.scale[self.starts[1] + rows]

    def astype(self, dtype: DTypeLike) -> jax.Array:
        return self[jnp.arange(math.prod(self.shape[:-1]))].reshape(self.shape).astype(dtype)


class Bundle(struct.PyTreeNode):
    """Weights whose packed matrices share their arrays. Handing an array to a program takes some
    microseconds, which for a whole model would be a good part of a token's time."""

    weights: Any
    arrays: dict[str, jax.Array]

    @classmethod
    def of(cls, weights: Any) -> Self:
        parts: dict[str, list[jax.Array]] = collections.defaultdict(list)

        def append(name: str, array: Any) -> int:
            if array is None:
                return 0
            parts[name].append(array)
            return sum(map(len, parts[name][:-1]))

        def emptied(matrix: PackedMatrix) -> PackedMatrix:
            starts = append(matrix.dtype, matrix.values), append("scale", matrix.scale)
            return matrix.replace(values=None, scale=None, starts=starts)

        weights = _map_packed(emptied, weights)
        return cls(weights, {name: jnp.concatenate(arrays) for name, arrays in parts.items()})

    def opened(self) -> Any:
        def filled(matrix: PackedMatrix) -> PackedMatrix:
            scale = self.arrays["scale"] if matrix.dtype == "int8" else None
            return matrix.replace(values=self.arrays[matrix.dtype], scale=scale)

        return _map_packed(filled, self.weights)


def _map_packed(change: Any, tree: Any) -> Any:
    def is_packed(node: Any) -> bool:
        return isinstance(node, PackedMatrix)

    return jax.tree.map(lambda x: change(x) if is_packed(x) else x, tree, is_leaf=is_packed)
