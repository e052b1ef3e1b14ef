"""Calls a kernel as an operation of XLA."""

import ctypes
import dataclasses
import functools
import struct
from typing import Any

import jax
import numpy as np

from . import library
from .calls import Zeros
from .convention import ARGUMENT, ENTRY, NUMBER, RESULT, symbol
from .tiles import Tile

_KERNELS = (
    "products.product",
    "attention.attention",
    "attention.attention_gradient",
    "rows.norm",
    "rows.rotation",
    "rows.activation",
    "rows.cross_entropy",
    "memory.zeros",
)


@dataclasses.dataclass
class InPlace:
    """An operand that the kernel turns into a result."""

    array: jax.Array


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def launch(kernel: str, tasks: int, call: tuple[Any, ...]) -> Any:
    """`call` is one of those in `calls`. Returns its results, in the order of their fields."""
    operands: list[Any] = []
    results: list[Any] = []
    aliases, words = {}, list[int]()
    for field in jax.tree.leaves(call, is_leaf=lambda x: x is None or isinstance(x, Tile)):
        if isinstance(field, InPlace):
            operands.append(field.array)
            aliases[len(operands)] = len(results)
            field = jax.ShapeDtypeStruct(field.array.shape, field.array.dtype)
        if isinstance(field, jax.ShapeDtypeStruct):
            words += RESULT, len(results)
            results.append(field)
        elif isinstance(field, Tile):
            words += ENTRY, _tile_entry(field)
        elif isinstance(field, float):
            words += NUMBER, int.from_bytes(struct.pack("f", field), "little")
        elif isinstance(field, int | None):
            words += NUMBER, field or 0
        else:
            operands.append(field)
            words += ARGUMENT, len(operands)
    header = np.array([_kernel_entry(kernel), tasks, len(words) // 2, *words], np.int64)
    run = jax.ffi.ffi_call(
        symbol(kernel), results, input_output_aliases=aliases, vmap_method="sequential"
    )
    return run(header.view(np.int32), *operands)


def untouched_zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """They take no memory until they are written."""
    out = jax.ShapeDtypeStruct(shape, dtype)
    return launch("memory.zeros", 1, Zeros(out, out.size * out.dtype.itemsize))[0]


@functools.cache
def _kernel_entry(kernel: str) -> int:
    place = 8 * _KERNELS.index(kernel)
    library.set_entry(place, library.address_of(kernel))
    handler = jax.ffi.pycapsule(ctypes.c_void_p(library.address_of("threads.handle")))
    jax.ffi.register_ffi_target(symbol(kernel), handler, platform="cpu")
    library.start_threads()
    return place


@functools.cache
def _tile_entry(tile: Tile) -> int:
    place = 1024 + 64 * (tile.lanes // 16 * 25 + 5 * tile.left + tile.right)
    library.set_entry(place, library.address_of(tile), *tile)
    return place
