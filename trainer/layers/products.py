"""Matrix products in the compute dtype, accumulated in float32, forward and backward."""

import functools

import jax
import jax.numpy as jnp

from ..core import hardware


def product(spec: str, left: jax.Array, right: jax.Array, dtype: str) -> jax.Array:
    """A two-operand `einsum` with a float32 result."""
    return _product(spec, dtype, (left.dtype, right.dtype), left, right)


def _multiply(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = None
    if hardware.on_cpu():
        # XLA's fast kernels need the left operand's summed axis last. The barrier keeps XLA from
        # folding the transposition back into the product.
        axes, rest = spec.split(",")
        wanted = "".join(sorted(axes, key=lambda axis: axis not in rest.partition(">")[2]))
        if wanted != axes:
            left = jax.lax.optimization_barrier(jnp.einsum(f"{axes}->{wanted}", left))
            spec = f"{wanted},{rest}"
    elif left.dtype == jnp.float32:
        precision = "highest"  # Accelerators would otherwise round the operands to fewer bits.
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _product(
    spec: str, dtype: str, given: tuple[jnp.dtype, ...], left: jax.Array, right: jax.Array
) -> jax.Array:
    return _forward(spec, dtype, given, left, right)[0]


def _forward(
    spec: str, dtype: str, given: tuple[jnp.dtype, ...], left: jax.Array, right: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    operands = left.astype(dtype), right.astype(dtype)
    return _multiply(spec, *operands), operands


def _backward(
    spec: str,
    dtype: str,
    given: tuple[jnp.dtype, ...],
    operands: tuple[jax.Array, jax.Array],
    gradient: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule would multiply by the float32 gradient, and round the results instead."""
    left, right, out = spec.replace("->", ",").split(",")
    gradient = gradient.astype(dtype)
    return (
        _multiply(f"{out},{right}->{left}", gradient, operands[1]).astype(given[0]),
        _multiply(f"{left},{out}->{right}", operands[0], gradient).astype(given[1]),
    )


_product.defvjp(_forward, _backward)
