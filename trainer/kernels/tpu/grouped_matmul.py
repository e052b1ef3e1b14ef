"""A product for each expert, with JAX's Megablox kernels."""

import math

import jax

_LANES = 128


def obstacle(sizes: list[int], dtype: str) -> str | None:
    if dtype != "bfloat16" or any(size % _LANES for size in sizes):
        return f"the TPU's needs dtype=bfloat16, and widths that are multiples of {_LANES}"
    return None


def tile_size(mean_load: float) -> int:
    return 512 if mean_load > 1024 else _LANES


def grouped_matmul(
    x: jax.Array, stack: jax.Array, tiles: jax.Array, tile: int, dtype: str
) -> jax.Array:
    """Rows [n, in] through `stack`, [experts, out, in]. The experts take so many `tiles` of rows
    each, in order. Rows after the last of these are left unwritten."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    block = math.gcd(*stack.shape[1:], 512)
    return gmm(x, stack, tiles * tile, x.dtype, (tile, block, block), None, None, True)
