"""A product for each expert, in one kernel. It takes groups of any size, so none is padded."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .matmul import gradients_through, through


def obstacle(sizes: list[int], dtype: str) -> str | None:
    return None


def tile_size(mean_load: float) -> int:
    return 1


def grouped_matmul(x: jax.Array, stack: Any, tiles: jax.Array, tile: int, dtype: str) -> jax.Array:
    return _grouped(dtype, jnp.float32(x), stack, jnp.cumulative_sum(tiles, include_initial=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(dtype: str, x: jax.Array, stack: Any, bounds: jax.Array) -> jax.Array:
    return through(x, stack, dtype, bounds)


def _backward(dtype: str, saved: Any, outer: jax.Array) -> tuple[Any, ...]:
    x, stack, bounds = saved
    d_x, d_stack = gradients_through(x, stack, dtype, bounds, outer)
    return d_x, d_stack.astype(stack.dtype), None


_grouped.defvjp(lambda *inputs: (_grouped(*inputs), inputs[1:]), _backward)
