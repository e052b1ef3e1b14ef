"""Copies a block of an operand into the form and the order in which the tile takes it.

Each loop is called with constants in the commonest cases, which then compile without conditions.
"""

from typing import NamedTuple

from ..tiles import BFLOAT16, FLOAT32, INT16
from .language import helper, prefetch, routine, set_float
from .tile import ROW_SCALE
from .vectors import (
    LANES,
    largest,
    load_any,
    maximum,
    paired,
    rounded,
    store,
    store_bfloat16,
    store_int16,
    total,
    vector,
)


class Operand(NamedTuple):
    """A matrix in memory, as a `Layout` describes it, but in bytes."""

    address: int
    stride: int
    item_size: int
    depth_first: int
    block_stride: int


@helper
def _rows(
    source: Operand,
    rows: int,
    depth: int,
    target: int,
    stride: int,
    form: int,
    size: int,
    whole: int,
) -> None:
    for row in range(rows):
        start, packed, factor = (
            source.address + row * source.stride,
            target + row * stride,
            vector(1.0),
        )
        if form == INT16:
            top, zero = vector(1e-30), vector(0.0)
            for n in range(0, depth, LANES):
                x = load_any(start + size * n, size, LANES if whole else depth - n)
                top, zero = maximum(maximum(x, 0.0 - x), top), zero + x * 0.0
            # `zero` carries a NaN, which whole numbers cannot.
            set_float(packed + ROW_SCALE, largest(top) / 32767 + total(zero))
            factor = vector(32767 / largest(top))
        ahead = start + 4 * source.stride * (rows > 4)
        for n in range(0, depth, LANES):
            prefetch(ahead + size * n)
            x = load_any(start + size * n, size, LANES if whole else depth - n)
            if form == INT16:
                store_int16(packed + 2 * n, x * factor)
            elif form == BFLOAT16:
                store_bfloat16(packed + 2 * n, x)
            else:
                store(packed + 4 * n, x if form == FLOAT32 else rounded(x), LANES)


@routine
def pack_rows(source: Operand, rows: int, depth: int, form: int, target: int, stride: int) -> None:
    """Each row is filled up with zeros to whole vectors."""
    is_common = source.item_size == 4 and depth % LANES == 0
    if is_common and form == FLOAT32:
        _rows(source, rows, depth, target, stride, FLOAT32, 4, 1)
    elif is_common and form == BFLOAT16:
        _rows(source, rows, depth, target, stride, BFLOAT16, 4, 1)
    elif is_common and form == INT16:
        _rows(source, rows, depth, target, stride, INT16, 4, 1)
    else:
        _rows(source, rows, depth, target, stride, form, source.item_size, 0)


@helper
def _steps(
    source: Operand,
    count: int,
    depth: int,
    target: int,
    width: int,
    form: int,
    size: int,
    whole: int,
) -> None:
    for k in range(0, depth, 2 if form == BFLOAT16 else 1):
        for n in range(0, count, LANES):
            place, left = (
                source.address + k * source.stride + size * n,
                LANES if whole else count - n,
            )
            prefetch(place + size * width)
            x = load_any(place, size, left)
            if form == BFLOAT16:
                prefetch(place + source.stride + size * width)
                x = paired(x, load_any(place + source.stride, size, left if k + 1 < depth else 0))
            elif form != FLOAT32:
                x = rounded(x)
            store(target + 4 * n, x, LANES)
        target += 4 * width


@routine
def pack_steps(source: Operand, count: int, depth: int, form: int, target: int, width: int) -> None:
    """A panel, from `count` columns of an operand that has the depth first."""
    count = min(count, width)
    is_common = source.item_size == 4 and count % LANES == 0
    if is_common and form == FLOAT32:
        _steps(source, count, depth, target, width, FLOAT32, 4, 1)
    elif is_common and form == BFLOAT16:
        _steps(source, count, depth, target, width, BFLOAT16, 4, 1)
    else:
        _steps(source, count, depth, target, width, form, source.item_size, 0)
