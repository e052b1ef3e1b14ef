"""Matrix products in the compute dtype, accumulated in float32, forward and backward."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..core import hardware


def product(spec: str, left: jax.Array, right: jax.Array, dtype: str) -> jax.Array:
    """A two-operand `einsum` with a float32 result.

    On the CPU, `right` is repacked before each product and `left` is read in place. A large
    operand with little work for each element therefore belongs on the left.
    """
    return _product(spec, dtype, (left.dtype, right.dtype), left, right)


def product_in_place(rows: jax.Array, matrix: jax.Array, wide: DTypeLike) -> jax.Array:
    """`rows` through a narrow matrix, [out, in], for so few rows that fetching it is the cost.

    On the CPU, compiled to fuse sums, it is one loop that widens the matrix as it reads it. The
    barriers keep all else out of that loop.
    """
    terms = matrix[:, None].astype(wide) * jax.lax.optimization_barrier(rows).astype(wide)
    return jax.lax.optimization_barrier(terms.sum(-1)).T


def _multiply(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    if hardware.on_cpu():
        return _multiply_on_cpu(spec, left, right)
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


def _multiply_on_cpu(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA's fast kernels take only a left operand that has the result's rows, and its summed axis
    last. A weight's gradient is not of that form, so one of its operands is transposed."""
    first, second, out = spec.replace("->", ",").split(",")
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))

    def moved(rows: str) -> int:
        """The elements to transpose, with this operand on the left."""
        transposed = [rows, out] if out[-1] in rows else [rows]
        return sum(math.prod(sizes[axis] for axis in axes) for axes in transposed)

    if first[-1] in out and moved(second) <= moved(first):
        first, second, left, right = second, first, right, left
    rows_first = "".join(sorted(first, key=lambda axis: axis not in out))
    made = rows_first[:-1] + "".join(axis for axis in out if axis not in first)
    left = _rearranged(left, first, rows_first)
    if left.dtype == jnp.bfloat16:
        left, right = _in_plain_order(left), _in_plain_order(right)
    result = jnp.einsum(f"{rows_first},{second}->{made}", left, right, preferred_element_type="f4")
    return _rearranged(result, made, out)


def _in_plain_order(x: jax.Array) -> jax.Array:
    """XLA widens both operands to float32 if one comes from a transpose; a reshape hides that."""
    return jax.lax.optimization_barrier(x.reshape(1, *x.shape)).reshape(x.shape)


def _rearranged(x: jax.Array, axes: str, wanted: str) -> jax.Array:
    """The barriers keep XLA from folding the move into a product, or into slow scalar code."""
    if axes == wanted:
        return x
    return _in_plain_order(jnp.einsum(f"{axes}->{wanted}", jax.lax.optimization_barrier(x)))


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
