"""Matrix products on the tile."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ...core import axes
from ...core.arithmetic import cdiv, round_up
from .. import target
from . import library
from .calls import Layout, Product
from .launch import InPlace, floats, launch
from .packed import PackedMatrix
from .tiles import ROWS, Tile

# A block of rows stays in the second cache, while it meets each panel of a block of columns.
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 1024
_FEW_ROWS = 64
_MIN_TERMS_IN_A_TASK = 2**18
_ROWS_AS_COSTLY_AS_A_FETCH = 8


def takes(*arrays: Any) -> bool:
    """Whether kernels can run here. XLA cannot split one among devices."""
    has_kernels = target.current().instruction_set is not None
    return has_kernels and not axes.open_axes() and all(x.size for x in arrays)


def tile_for(dtype: str, packed: str | None = None) -> Tile:
    cpu = target.current().instruction_set
    assert cpu
    return Tile.of(cpu, dtype, packed)


def is_product(spec: str) -> bool:
    """Whether this `einsum` is one of matrices, after any leading axes that all three have."""
    first, second, out = spec.replace("->", ",").split(",")
    is_batched = first[:-2] == second[:-2] == out[:-2] and len(first) == len(second) == len(out) > 1
    return is_batched and set(first[-2:]) ^ set(second[-2:]) == set(out[-2:])


def einsum(
    spec: str, left: Any, right: Any, dtype: str, onto: Any = None, used: Any = None
) -> jax.Array:
    """In float32, added `onto` an array if there is one. All but the first `used` places along the
    axis `n` count as zeros."""
    first, second, out = spec.replace("->", ",").split(",")
    if out[-2] not in first:
        first, second, left, right = second, first, right, left
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    shape, [summed] = [sizes[axis] for axis in out], set(first) - set(out)
    (left, left_layout), (right, right_layout) = (
        _stored(x, names[-2] == summed) for x, names in ((left, first), (right, second))
    )
    call = Product(
        tile_for(dtype),
        left,
        right,
        floats(*shape) if onto is None else InPlace(onto),
        left_layout,
        right_layout,
        shape[-2],
        shape[-1],
        sizes[summed],
        groups=math.prod(shape[:-2]),
        accumulates=onto is not None,
    )
    if used is not None and summed == "n":
        call = call._replace(bounds=jnp.stack([0, used]), splits_depth=True)
    elif used is not None:
        call = call._replace(used_rows=used[None])
    return _run(call)


def through(
    rows: jax.Array, matrix: Any, dtype: str, bounds: Any = None, used: Any = None
) -> jax.Array:
    """[n, in] through a matrix [out, in], which may be packed. With `bounds`, it may be a stack
    with a matrix for each group of rows. Rows outside all groups are left unwritten, and those
    after the first `used` give zeros."""
    *stack, columns, depth = matrix.shape
    if isinstance(matrix, PackedMatrix) and (matrix.dtype, dtype) == ("float32", "bfloat16"):
        matrix = matrix.astype(dtype)
    if isinstance(matrix, PackedMatrix):
        tile, right = tile_for(dtype, matrix.dtype), (matrix.values, matrix.layout)
        scales = {"column_scales": matrix.scale, "first_scale": matrix.starts[1]}
    else:
        tile, right, scales = tile_for(dtype), _stored(matrix, False), {}
    left, layout = _stored(rows, False)
    layouts, sizes = (layout._replace(group_stride=0), right[1]), (len(rows), columns, depth)
    call = Product(tile, left, right[0], floats(*sizes[:2]), *layouts, *sizes, math.prod(stack))
    return _run(
        call._replace(bounds=bounds, used_rows=None if used is None else used[None], **scales)
    )


def gradients_through(
    rows: jax.Array, stack: jax.Array, dtype: str, bounds: jax.Array, outer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Those of float32 `rows` and of `stack`, for `through` with groups."""
    groups, columns, depth = stack.shape

    tile, (stack, by_group) = tile_for(dtype), _stored(stack, True)
    layouts, sizes = (Layout(columns, 4, False, 0), by_group), (len(rows), depth, columns)
    d_rows = Product(tile, outer, stack, floats(*rows.shape), *layouts, *sizes, groups, bounds)
    layouts, sizes = (
        (Layout(columns, 4, True, 0), Layout(depth, 4, True, 0)),
        (columns, depth, len(rows)),
    )
    d_stack = Product(tile, outer, rows, floats(*stack.shape), *layouts, *sizes, groups, bounds)
    return _run(d_rows), _run(d_stack._replace(splits_depth=True))


def _stored(x: jax.Array, depth_first: bool) -> tuple[jax.Array, Layout]:
    x = x if x.dtype in (jnp.bfloat16, jnp.int8) else x.astype(jnp.float32)
    return x, Layout(x.shape[-1], x.dtype.itemsize, depth_first, math.prod(x.shape[-2:]))


def _run(call: Product) -> jax.Array:
    """Cuts the longer side of a block until there are enough tasks for the threads."""
    is_ragged = call.bounds is not None and not call.splits_depth
    rows, depth = call.rows, call.depth // (call.groups if call.splits_depth else 1)
    groups = min(call.groups, rows) if is_ragged else call.groups
    terms = (rows * (1 if is_ragged else groups) + groups * _ROWS_AS_COSTLY_AS_A_FETCH) * depth
    # With few rows the weights' way from memory is the cost, and long runs of them come faster.
    each, widest = (1, _BLOCK_COLUMNS * 8) if rows <= _FEW_ROWS else (4, _BLOCK_COLUMNS)
    threads = library.thread_count()
    wanted = min(terms * call.columns // _MIN_TERMS_IN_A_TASK, threads * each)
    down, across = cdiv(rows, _BLOCK_ROWS), cdiv(call.columns, widest)
    # A last round that leaves threads idle matters only if the rounds are few.
    while (tasks := groups * down * across) < wanted or (
        threads <= wanted and tasks < 8 * threads and tasks % threads
    ):
        if rows / down > call.columns / across:
            down += 1
        else:
            across += 1
    together = call.tile.width if call.left_layout.depth_first else ROWS
    block_rows = round_up(cdiv(rows, down), together)
    block_columns = round_up(cdiv(call.columns, across), call.tile.width)
    blocks = rows // block_rows + groups if is_ragged else groups * cdiv(rows, block_rows)
    call = call._replace(block_rows=block_rows, block_columns=block_columns)
    return launch("products.product", blocks * cdiv(call.columns, block_columns), call)[0]
