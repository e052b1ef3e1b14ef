"""Applies rotary position embeddings."""

import jax
import jax.numpy as jnp

from .cpu import matmul as cpu_matmul
from .cpu import rows as cpu

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and sines, each [batch or 1, time, 1, rotated channels / 2]."""


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotates each head of `x`, [batch, time, heads, head_dim], or only its first channels."""
    cos, sin = rotation
    if 2 * cos.shape[-1] < x.shape[-1]:
        first, rest = jnp.split(x, [2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([rotate(first, rotation), rest], axis=-1)
    shapes = [(rows, x.shape[1], 1, x.shape[-1] / 2) for rows in (1, len(x))]
    if cpu_matmul.takes(x) and x.ndim == 4 and cos.shape == sin.shape and cos.shape in shapes:
        return cpu.rotate(1.0, *map(jnp.float32, (x, cos, sin)))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
