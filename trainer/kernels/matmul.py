"""Matrix products in the compute dtype, accumulated in float32, forward and backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes
from . import target, tuning
from .cpu import matmul as cpu
from .cpu.packed import PackedMatrix
from .quantized import Int4Matrix, Matrix, ScaledMatrix, is_quantized


def matmul(
    spec: str, left: jax.Array, right: jax.Array, dtype: str, result: str = "float32"
) -> jax.Array:
    """A two-operand `einsum`. It is rounded to `result` before devices add up their parts."""
    return _matmul(spec, dtype, result, (left.dtype, right.dtype), left, right, None)


def add_product(onto: jax.Array, spec: str, left: Any, right: Any, dtype: str) -> jax.Array:
    """`onto + matmul(...)`, with no gradient."""
    if cpu.takes(left, right) and cpu.is_product(spec):
        return cpu.einsum(spec, left, right, dtype, onto)
    return onto + matmul(spec, left, right, dtype)


def linear(
    x: jax.Array, matrix: Any, dtype: str, result: str = "float32", lengths: Any = None
) -> jax.Array:
    """Maps the last axis of `x` through a matrix stored [out, in]. `lengths` has the real tokens
    of each row of the batch. The result for the padding at its end may be anything."""
    split, open_axes = axes.spec_of(x.shape, "batch"), set(axes.open_axes())
    if (
        target.current().instruction_set
        and open_axes
        and open_axes == set(jax.tree.leaves(tuple(split)))
    ):
        own = functools.partial(linear, dtype=dtype, result=result)
        return axes.per_device(own, (split, PartitionSpec()), split)(x, matrix)
    rows = _as_rows(x)
    has_lengths = lengths is not None and x.ndim > 2 and len(x) == len(lengths)
    if isinstance(matrix, PackedMatrix):
        bounds = used = None
        if has_lengths and len(x) > 1:
            real_rows = jnp.where(lengths > 0, jnp.arange(len(x)) + 1, 0).max()
            bounds = jnp.stack([0, real_rows * (len(rows) // len(x))])
        elif has_lengths and x.ndim == 3 and len(rows) > 1:
            used = lengths[0]
        y = cpu.through(rows, matrix, dtype, bounds, used)
    elif isinstance(matrix, ScaledMatrix | Int4Matrix):
        y = _quantized_linear(dtype, result, rows.dtype, rows, matrix)
    else:
        used = None
        if has_lengths and x.ndim == 3 and cpu.takes(x):
            used = jnp.where(lengths > 0, jnp.arange(len(x)) * x.shape[1] + lengths, 0).max()
        given = rows.dtype, matrix.dtype
        y = _matmul(_for(rows, "ni,oi->no"), dtype, result, given, rows, matrix, used)
    return y.reshape(*x.shape[:-1], matrix.shape[-2])


def project(
    x: jax.Array, matrix: Matrix, dtype: str, precision: str = "default", lengths: Any = None
) -> jax.Array:
    """`linear` for a layer, whose result is an activation. `precision` may be int8 or fp8."""
    result = tuning.transfer_dtype(dtype)
    if precision == "default":
        return linear(x, matrix, dtype, result, lengths)
    rows = _as_rows(x)
    return _low_precision(dtype, result, precision, rows, matrix).reshape(*x.shape[:-1], -1)


def _as_rows(x: jax.Array) -> jax.Array:
    """The CPU's forms take a matrix. Joining axes would undo a split along the sequence."""
    return x.reshape(-1, x.shape[-1]) if cpu.takes(x) else x


def _for(rows: jax.Array, spec: str) -> str:
    """`spec`, with `n` standing for all the leading axes of `rows`."""
    return spec.replace("n", "nabcde"[: rows.ndim - 1])


def _multiply(
    spec: str, left: jax.Array, right: jax.Array, dtype: str, result: str, used: Any = None
) -> jax.Array:
    if cpu.takes(left, right) and cpu.is_product(spec):
        return cpu.einsum(spec, left, right, dtype, used=used).astype(result)
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = "highest" if dtype == "float32" else None
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(spec, *operands, precision=precision, preferred_element_type=result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _matmul(spec: str, dtype: str, result: str, given: Any, *operands: Any) -> jax.Array:
    return _forward(spec, dtype, result, given, *operands)[0]


def _forward(
    spec: str, dtype: str, result: str, given: Any, left: jax.Array, right: jax.Array, used: Any
) -> tuple[jax.Array, Any]:
    operands = tuning.for_transfer(left, dtype), tuning.for_transfer(right, dtype)
    return _multiply(spec, *operands, dtype, result, used), (*operands, used)


def _backward(
    spec: str, dtype: str, result: str, given: Any, operands: Any, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    """JAX's own rule would multiply by the float32 gradient."""
    left, right, out = spec.replace("->", ",").split(",")
    gradient, result = tuning.for_transfer(gradient, dtype), tuning.transfer_dtype(dtype)
    multiply = functools.partial(_multiply, dtype=dtype, result=result, used=operands[2])
    return (
        multiply(f"{out},{right}->{left}", gradient, operands[1]).astype(given[0]),
        multiply(f"{left},{out}->{right}", operands[0], gradient).astype(given[1]),
        None,
    )


_matmul.defvjp(_forward, _backward)


# A quantized matrix gets no gradient, and is widened again for the backward pass, not kept so.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _quantized_linear(dtype: str, result: str, given: Any, rows: Any, matrix: Any) -> jax.Array:
    if isinstance(matrix, Int4Matrix):
        return linear(rows, matrix.astype(dtype), dtype, result)
    sums = _multiply(_for(rows, "ni,oi->no"), rows, matrix.values, dtype, result)
    return (sums * matrix.scale).astype(result)


def _quantized_backward(dtype: str, result: str, given: Any, matrix: Any, gradient: Any) -> Any:
    matrix, gradient = tuning.no_sooner(matrix, gradient)
    spec = _for(gradient, "no,oi->ni")
    return matmul(spec, gradient, matrix.astype(dtype), dtype, result).astype(given), None


_quantized_linear.defvjp(
    lambda *inputs: (_quantized_linear(*inputs), inputs[-1]), _quantized_backward
)


# Each token and each output channel has a scale of its own, taken from this call's values. So
# there is no state to save, and no token's result depends on another's.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _low_precision(dtype: str, result: str, precision: str, rows: Any, matrix: Any) -> jax.Array:
    if not (isinstance(matrix, ScaledMatrix) and matrix.precision == precision):
        matrix = ScaledMatrix.of(matrix.astype(jnp.float32), precision)
    rows = ScaledMatrix.of(rows, precision)
    if target.current().is_cpu:  # Both kinds of value are exact in bfloat16.
        sums = linear(rows.values.astype(dtype), matrix.values.astype(dtype), dtype)
    else:
        wide = jnp.int32 if precision == "int8" else result
        sums = jnp.einsum("...i,oi->...o", rows.values, matrix.values, preferred_element_type=wide)
    return (sums * rows.scale[..., None] * matrix.scale).astype(result)


def _low_backward(dtype: str, result: str, precision: str, saved: Any, gradient: Any) -> Any:
    """A weight's gradient stays in `dtype`: it sums over tokens, which share no scale."""
    rows, matrix = saved
    d_rows = _low_precision(dtype, result, precision, gradient, matrix.astype(jnp.float32).T)
    if is_quantized(matrix):
        return d_rows.astype(rows.dtype), None
    d_matrix = matmul(_for(rows, "ni,no->oi"), rows, gradient, dtype, result)
    return d_rows.astype(rows.dtype), d_matrix.astype(matrix.dtype)


_low_precision.defvjp(lambda *inputs: (_low_precision(*inputs), inputs[-2:]), _low_backward)
