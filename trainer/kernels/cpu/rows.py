"""Norms, rotations, activations and the loss, each in one pass over memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...core.arithmetic import cdiv
from .calls import Activation, CrossEntropy, Norm, Rotation
from .launch import InPlace, floats, launch

_ELEMENTS_IN_A_TASK = 2**13
_MAX_NORM_TASKS = 64  # Each has its own share of the weights' gradients.


def _norm_call(
    centered: bool, epsilon: float, x: jax.Array, scale: Any, bias: Any
) -> tuple[int, Norm]:
    rows, width = x.size // x.shape[-1], x.shape[-1]
    block = max(cdiv(_ELEMENTS_IN_A_TASK, width), cdiv(rows, _MAX_NORM_TASKS))
    call = Norm(x, scale, bias, floats(*x.shape), rows, width, block, centered, float(epsilon))
    return cdiv(rows, block), call


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def norm(centered: bool, epsilon: float, x: jax.Array, scale: Any, bias: Any) -> jax.Array:
    """All are float32."""
    return launch("rows.norm", *_norm_call(centered, epsilon, x, scale, bias))[0]


def _norm_backward(centered: bool, epsilon: float, saved: Any, outer: jax.Array) -> tuple[Any, ...]:
    tasks, call = _norm_call(centered, epsilon, *saved)
    call = call._replace(d_out=outer, d_weights=floats(tasks, 2, call.width))
    d_x, shares = launch("rows.norm", tasks, call)
    d_scale, d_bias = shares.sum(0)
    return d_x, d_scale, None if call.bias is None else d_bias


norm.defvjp(lambda *inputs: (norm(*inputs), inputs[2:]), _norm_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def rotate(direction: float, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """`x` is [batch, time, heads, size], and the tables [batch or 1, time, 1, size / 2]."""
    batch, length, heads, size = x.shape
    sizes = batch * length, len(cos) * length, heads, size // 2
    call = Rotation(
        x, cos, sin, floats(*x.shape), *sizes, cdiv(_ELEMENTS_IN_A_TASK, heads * size), direction
    )
    return launch("rows.rotation", cdiv(call.tokens, call.block), call)[0]


def _rotate_backward(direction: float, saved: Any, outer: jax.Array) -> tuple[Any, ...]:
    """The tables get a gradient too, as angles may be learned. XLA drops it where they are not."""
    x, cos, sin = saved
    (first, second), (d_first, d_second) = (jnp.split(each, 2, axis=-1) for each in (x, outer))
    shares = d_first * first + d_second * second, direction * (d_second * first - d_first * second)
    summed = (2,) if len(cos) == len(x) else (0, 2)
    return rotate(-direction, outer, cos, sin), *(s.sum(summed, keepdims=True) for s in shares)


rotate.defvjp(lambda *inputs: (rotate(*inputs), inputs[1:]), _rotate_backward)


def _activate(slopes: tuple[float, float], x: jax.Array, factor: Any, outer: Any = None) -> Any:
    out = floats(*x.shape)
    call = Activation(x, factor, out, x.size, _ELEMENTS_IN_A_TASK, *slopes, outer)
    call = call._replace(d_factor=None if factor is None or outer is None else out)
    return launch("rows.activation", cdiv(x.size, call.block), call)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def self_gated(slopes: tuple[float, float], x: jax.Array, factor: Any) -> jax.Array:
    return _activate(slopes, x, factor)[0]


self_gated.defvjp(
    lambda *inputs: (self_gated(*inputs), inputs[1:]),
    lambda slopes, saved, outer: (*_activate(slopes, saved[0], saved[1], outer), None)[:2],
)


def cross_entropy(logits: jax.Array, targets: jax.Array, weights: Any) -> tuple[Any, ...]:
    (rows, width), column = logits.shape, floats(len(logits))
    given = (logits, None) if weights is None else (InPlace(logits), jnp.float32(weights))
    block = cdiv(_ELEMENTS_IN_A_TASK, width)
    call = CrossEntropy(given[0], jnp.int32(targets), given[1], column, column, rows, width, block)
    *gradient, losses, correct = launch("rows.cross_entropy", cdiv(rows, block), call)
    return losses, correct > 0, *(gradient or [None])
