"""Matrix products: operands are packed a block at a time, and go through the tile."""

from typing import Any, NamedTuple

from ..calls import MAX_BLOCK_ROWS, Product
from ..tiles import BFLOAT16, FLOAT32, INT8, INT16, MAX_STEPS, ROWS
from .language import helper, int32_at, invoke, prefetch, reader, routine
from .packing import Operand, pack_rows, pack_steps
from .tile import ROW_SCALE
from .vectors import (
    LANES,
    copy,
    load,
    store,
    transpose,
)

# Scratch memory holds the left operand's block, a panel, its rows before they are transposed, and
# results that are narrower than a vector. Rows lie an odd number of cache lines apart.
_WIDEST, _CLOSE_ROWS = 64, 8192
_PACKED_ROW = 8 * MAX_STEPS + 64
_PANEL = MAX_BLOCK_ROWS * _PACKED_ROW
_UNTURNED = _PANEL + 4 * _WIDEST * (MAX_STEPS + 4)
_EDGE = _UNTURNED + _WIDEST * (4 * MAX_STEPS + 64)
SCRATCH_USED = _EDGE + MAX_BLOCK_ROWS * 4 * _WIDEST


class LoadedTile(NamedTuple):
    """A `Tile`, with the address of its code."""

    code: int
    lanes: int
    width: int
    left: int
    right: int


_read_tile, _read_product = reader(LoadedTile), reader(Product)


@helper
def moved(matrix: Operand, across: int, deeper: int) -> Operand:
    down, along = (deeper, across) if matrix.depth_first else (across, deeper)
    address = matrix.address + down * matrix.stride + along * matrix.item_size
    return Operand(
        address, matrix.stride, matrix.item_size, matrix.depth_first, matrix.block_stride
    )


@helper
def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


@routine
def multiply(
    tile_at: int,
    left: Operand,
    right: Operand,
    out: int,
    out_stride: int,
    rows: int,
    columns: int,
    depth: int,
    adds: int,
    scratch: int,
) -> None:
    """Up to MAX_BLOCK_ROWS rows, on this thread. The depth must not be zero."""
    tile = _read_tile(tile_at)
    width, per_step = tile.width, 2 if tile.right == BFLOAT16 or tile.right == INT8 else 1
    all_steps = _cdiv(depth, per_step)
    blocks = _cdiv(all_steps, MAX_STEPS)
    block_steps = _cdiv(all_steps, blocks)
    # Packing repays itself over several panels, unless the rows lie close together as they are.
    is_close = not left.depth_first and left.stride <= _CLOSE_ROWS and left.stride % 4096
    in_place = tile.left == FLOAT32 and left.item_size == 4 and depth % per_step == 0
    in_place = in_place and (columns <= 64 or is_close != 0)
    # The next panel of a packed matrix is fetched bit by bit, while this one meets all the rows.
    ahead = _cdiv(min(64, width * 2 if tile.right == INT8 else 64), _cdiv(rows, ROWS))
    ahead = ahead if right.block_stride else 0
    left_step = 4 if tile.left == BFLOAT16 or tile.left == INT16 else 4 * per_step
    packed_row = (max(block_steps * left_step, (tile.left == INT16) * (ROW_SCALE + 4)) + 63) // 64
    packed_row = 64 * (packed_row | 1)
    for block in range(blocks):
        first = block * block_steps * per_step
        size = min(block_steps * per_step, depth - first)
        steps, own = _cdiv(size, per_step), moved(left, 0, first)
        # The left operand's address, and the bytes between its rows and between its steps.
        place, together = (scratch, packed_row, left_step), rows
        if in_place:
            place = (
                (own.address, 4, own.stride)
                if own.depth_first
                else (own.address, own.stride, left_step)
            )
        elif own.depth_first:
            place, together = (scratch, 4, 4 * width), width
            for row in range(0, rows, width):
                target = scratch + row * 4 * steps
                pack_steps(moved(own, row, 0), rows - row, size, tile.left, target, width)
        else:
            pack_rows(own, rows, size, tile.left, scratch, packed_row)

        for column in range(0, columns, width):
            count, panel = min(width, columns - column), scratch + _PANEL
            if right.block_stride:
                panel = right.address + block * right.block_stride + column * right.stride
            elif right.depth_first:
                pack_steps(moved(right, column, first), count, size, tile.right, panel, width)
            else:
                unturned, stride = scratch + _UNTURNED, 4 * MAX_STEPS + 64
                pack_rows(moved(right, column, first), count, size, tile.right, unturned, stride)
                for n in range(0, count, LANES):
                    for step in range(0, steps, 4):
                        source, target = unturned + n * stride, panel + 4 * (step * width + n)
                        transpose(source + 4 * step, stride, target, 4 * width)

            is_edge = count != width and count != tile.lanes and count != 2 * tile.lanes
            goes_on, result = adds or block, out + 4 * column
            sums, sums_stride = (scratch + _EDGE, 4 * width) if is_edge else (result, out_stride)
            for row in range(rows if is_edge and goes_on else 0):
                copy(sums + row * sums_stride, result + row * out_stride, count, 1.0)
            for row in range(0, rows, together):
                operands = place[0] + row * 4 * steps, place[1], place[2], panel, steps
                results = sums + row * sums_stride, sums_stride, min(together, rows - row), count
                invoke(tile.code, operands + results + (goes_on, ahead))
            for row in range(rows if is_edge else 0):
                copy(result + row * out_stride, sums + row * sums_stride, count, 1.0)


@helper
def _operand(address: int, layout: Any, group: int) -> Operand:
    size = layout.item_size
    address += (layout.start + group * layout.group_stride) * size
    return Operand(
        address, layout.stride * size, size, layout.depth_first, layout.block_stride * size
    )


@routine
def product(call: int, task: int, scratch: int) -> None:
    p = _read_product(call)
    across = _cdiv(p.columns, p.block_columns)
    block, column = task // across, task % across * p.block_columns
    count, depth, start = min(p.block_columns, p.columns - column), p.depth, 0
    if p.bounds and not p.splits_depth:  # The groups share out the rows, and their blocks.
        row = stop = 0
        for group in range(p.groups):
            row = min(max(int32_at(p.bounds + 4 * group), 0), p.rows) + block * p.block_rows
            stop = min(int32_at(p.bounds + 4 * group + 4), p.rows)
            if row < stop:
                break
            block -= _cdiv(max(stop - row + block * p.block_rows, 0), p.block_rows)
        out = p.out
    else:
        down = _cdiv(p.rows, p.block_rows)
        group, row, stop = block // down, block % down * p.block_rows, p.rows
        out = p.out + 4 * group * p.rows * p.columns
        if p.bounds:
            start = min(max(int32_at(p.bounds + 4 * group), 0), depth)
            depth = min(int32_at(p.bounds + 4 * group + 4), depth) - start
    rows, stride = min(p.block_rows, stop - row), 4 * p.columns
    out += row * stride + 4 * column
    if p.used_rows:
        used = max(int32_at(p.used_rows) - row, 0)
        for n in range(used, rows):
            invoke("memset", (out + n * stride, 0, 4 * count))
        rows = min(rows, used)
    if rows <= 0:
        return
    if depth <= 0:
        for n in range(0 if p.accumulates else rows):
            invoke("memset", (out + n * stride, 0, 4 * count))
        return
    left = moved(_operand(p.left, p.left_layout, group), row, start)
    right = moved(_operand(p.right, p.right_layout, group), column, start)
    scales = p.column_scales + 4 * (p.first_scale + group * p.columns + column)
    for m in range(0, count if p.column_scales else 0, LANES):
        prefetch(scales + 4 * m)
    multiply(p.tile, left, right, out, stride, rows, count, depth, p.accumulates, scratch)
    for n in range(rows if p.column_scales else 0):
        for m in range(0, count, LANES):
            place = out + n * stride + 4 * m
            store(place, load(place, count - m) * load(scales + 4 * m, count - m), count - m)
