"""LayerNorm and RMSNorm over the last axis, in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .cpu import matmul as cpu_matmul
from .cpu import rows as cpu

_Saved = tuple[jax.Array, jax.Array]


def norm(x: jax.Array, scale: jax.Array, bias: Any, centered: bool, epsilon: float) -> jax.Array:
    if cpu_matmul.takes(x):
        return cpu.norm(centered, epsilon, *jax.tree.map(jnp.float32, (x, scale, bias)))
    y = _standardize(centered, epsilon, x.astype(jnp.float32)) * scale
    return y if bias is None else y + bias


# The closed form of the gradient stores one array and takes fewer passes than the derived one.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _standardize(centered: bool, epsilon: float, x: jax.Array) -> jax.Array:
    return _forward(centered, epsilon, x)[0]


def _forward(centered: bool, epsilon: float, x: jax.Array) -> tuple[jax.Array, _Saved]:
    if centered:
        x -= x.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    y = x * factor
    return y, (y, factor)


def _backward(centered: bool, epsilon: float, saved: _Saved, outer: jax.Array) -> tuple[jax.Array]:
    y, factor = saved
    mean = outer.mean(-1, keepdims=True) if centered else 0
    return (factor * (outer - mean - y * (outer * y).mean(-1, keepdims=True)),)


_standardize.defvjp(_forward, _backward)
