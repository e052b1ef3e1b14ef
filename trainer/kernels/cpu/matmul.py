"""Matrix products, arranged so that XLA's CPU compiler picks its fast kernels."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..quantized import LEVELS, ScaledMatrix, quantize, scale_for

FEW_ROWS = 128
"""Up to here, the weights go on the left: XLA repacks the right operand for each product."""
_MOST_ROWS_FOR_INT8 = 32
_MOST_BFLOAT16_ROWS_IN_PLACE = 4
_MOST_INT8_ROWS_IN_PLACE = 8


def einsum(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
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


def reads_in_place(rows: jax.Array, matrix: jax.Array) -> bool:
    return matrix.dtype == jnp.bfloat16 and len(rows) <= _MOST_BFLOAT16_ROWS_IN_PLACE


def in_place(rows: jax.Array, matrix: jax.Array, wide: DTypeLike) -> jax.Array:
    """`rows` through a narrow matrix, [out, in], for so few rows that fetching it is the cost.

    Compiled to fuse sums, it is one loop that widens the matrix as it reads it. The
    barriers keep all else out of that loop.
    """
    terms = matrix[:, None].astype(wide) * jax.lax.optimization_barrier(rows).astype(wide)
    return jax.lax.optimization_barrier(terms.sum(-1)).T


def multiplies_int8(rows: jax.Array, matrix: ScaledMatrix) -> bool:
    return matrix.precision == "int8" and len(rows) <= _MOST_ROWS_FOR_INT8


def int8_linear(rows: jax.Array, matrix: ScaledMatrix) -> jax.Array:
    """With few rows, widening the matrix would cost more than the product. The activations become
    integers instead, of about 15 bits: 8 are too coarse."""
    multiply = _read_in_place if len(rows) <= _MOST_INT8_ROWS_IN_PLACE else _repacked
    return multiply(rows, matrix.values) * matrix.scale


def _read_in_place(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each row as int16, with steps coarse enough that its sum fits in 32 bits."""
    size = jnp.abs(rows)
    fits_the_sum = size.sum(-1, keepdims=True) * (LEVELS / 2**30)
    step = jnp.maximum(size.max(-1, keepdims=True) / (2**15 - 1), fits_the_sum) + 1e-30
    return in_place(jnp.round(rows / step).astype(jnp.int16), matrix, jnp.int32) * step


def _repacked(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """XLA's int8 product, which copies the matrix first. A row is a value and its remainder."""
    step = scale_for(jnp.abs(rows).max(-1, keepdims=True))
    fine_step = step / (2 * LEVELS)
    coarse = quantize(rows, step)
    both = jnp.concatenate([coarse, quantize(rows - coarse * step, fine_step)])
    sums = jnp.einsum("ni,oi->no", both, matrix, preferred_element_type=jnp.int32)
    return sums[: len(rows)] * step + sums[len(rows) :] * fine_step
