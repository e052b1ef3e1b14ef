"""LayerNorm and RMSNorm, always computed in float32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from .linear import weight

_Saved = tuple[jax.Array, jax.Array]


class Norm(nn.Module):
    """LayerNorm over the last axis if `centered`, and otherwise RMSNorm."""

    centered: bool = False
    epsilon: float = 1e-5
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = x.shape[-1:]
        x = _standardize(self.centered, self.epsilon, x.astype(jnp.float32))
        x *= weight(self, "scale", shape, (None,), mean=1.0)
        return x + weight(self, "bias", shape, (None,)) if self.use_bias else x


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
