"""Matrix products in the compute dtype, accumulated in float32, forward and backward."""

import functools

import jax
import jax.numpy as jnp

from . import target
from .cpu import matmul as cpu
from .quantized import Int8Matrix

Matrix = jax.Array | Int8Matrix


def matmul(spec: str, left: jax.Array, right: jax.Array, dtype: str) -> jax.Array:
    """A two-operand `einsum` with a float32 result. On the CPU, a large operand with little work
    for each element belongs on the left."""
    return _matmul(spec, dtype, (left.dtype, right.dtype), left, right)


def linear(x: jax.Array, matrix: Matrix, dtype: str) -> jax.Array:
    """Maps the last axis of `x` through a matrix stored [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    is_few = target.current().is_cpu and len(rows) <= cpu.FEW_ROWS
    if isinstance(matrix, Int8Matrix):
        if is_few and len(rows) <= cpu.MOST_ROWS_FOR_INT8:
            y = cpu.int8_linear(rows, matrix)
        else:
            y = matmul("ni,oi->no", rows, matrix.values.astype(dtype), dtype) * matrix.scale
    elif is_few and cpu.reads_in_place(rows, matrix):
        y = cpu.in_place(rows.astype(dtype).astype(jnp.float32), matrix, jnp.float32)
    elif is_few:
        y = matmul("oi,ni->no", matrix, rows, dtype)
    else:
        y = matmul("ni,oi->no", rows, matrix, dtype)
    return y.reshape(*x.shape[:-1], -1)


def _multiply(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    if target.current().is_cpu:
        return cpu.einsum(spec, left, right)
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _matmul(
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


_matmul.defvjp(_forward, _backward)
