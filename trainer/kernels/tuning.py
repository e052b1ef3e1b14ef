"""Choices that change a model's speed and memory on the current target, but not what it means."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from ..core import axes
from . import target
from .cpu.packed import PackedMatrix
from .gpu import compiler
from .quantized import Int4Matrix, Matrix, has_quantized, is_quantized, narrowed

_MAX_UNROLLED_LAYERS = 16


def transfer_dtype(dtype: str) -> str:
    """Of arrays that go to memory or to other devices, in a model that computes in `dtype`.
    Accelerators are short of bandwidth; on the CPU each conversion is the larger cost."""
    return "float32" if target.current().is_cpu else dtype


def for_transfer(x: Any, dtype: str) -> Any:
    return x if target.current().is_cpu else x.astype(dtype)


def weight_for_transfer(weight: jax.Array, dtype: str, *names: str | None) -> jax.Array:
    """Narrowed where it is stored. The compiler might otherwise gather it first."""
    if transfer_dtype(dtype) == weight.dtype or target.current().is_cpu:
        return weight
    return axes.constrain_weight(weight.astype(dtype), *names)


def no_sooner(weights: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    """For quantized weights. The compiler would otherwise widen them all ahead of their use, or
    keep the forward pass's copies."""
    return jax.lax.optimization_barrier((weights, x)) if has_quantized(weights) else (weights, x)


def packs_weights(devices: int) -> bool:
    """For decoding, with each copy of the weights on so many devices."""
    return devices == 1 and target.current().instruction_set is not None


def packed(matrix: Matrix, dtype: str, compute_dtype: str) -> Any:
    """Narrowed to `dtype`, and packed if the kernels take it so. They widen bfloat16 as they read
    it, so a matrix that comes in that dtype stays in it."""
    is_narrow = is_quantized(matrix) or (dtype == "float32" and matrix.dtype == "bfloat16")  # type: ignore[union-attr]
    matrix = matrix if is_narrow else narrowed(matrix, dtype)  # type: ignore[arg-type]
    cpu = target.current().instruction_set
    if (
        not cpu
        or isinstance(matrix, Int4Matrix)
        or (dtype, compute_dtype) == ("float32", "bfloat16")
    ):
        return matrix
    return PackedMatrix.of(matrix, cpu)


def scans_layers(count: int) -> bool:
    """On the CPU a scan copies each layer's weights, and compiles no sooner."""
    return count > _MAX_UNROLLED_LAYERS and not target.current().is_cpu


def microbatch_tokens(width: int, tokens_for_an_expert_tile: int) -> int | None:
    """On the CPU, microbatches that stay in the cache are faster and take less memory."""
    if not target.current().is_cpu:
        return None
    return max(512, 2**18 // width, tokens_for_an_expert_tile)


def skipping(is_needed: jax.Array, work: Callable[..., Any], skip: Any, *inputs: Any) -> Any:
    """`work(*inputs)`, or `skip(*inputs)` where it is not needed and asking that is cheap."""
    if target.current().branches_on_the_host:
        return work(*inputs)
    return jax.lax.cond(is_needed, work, skip, *inputs)


def compiler_options(devices: int) -> dict[str, Any] | None:
    """For the steps that train and evaluate."""
    is_nvidia = target.current().platform == "gpu" and target.current().generation
    return compiler.step_options(devices) if is_nvidia else None


def portable_kernels() -> AbstractContextManager[Any]:
    """For tracing a model only to learn its weights."""
    return target.use(target.current().portable())
