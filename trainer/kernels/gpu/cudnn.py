"""cuDNN's fused attention, through the primitives beneath JAX's public function.

That function takes no pages, keeps its mask for the backward pass, asks this machine's own GPU
what it can do, and embeds a pointer that defeats the compile cache.
"""

import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import target
from ..masks import AttentionMask

# Far below any score, yet small enough that subtracting it from itself leaves no large remainder.
MASKED = -32768.0


class Call(NamedTuple):
    """The settings of one attention call."""

    scale: float
    mask_type: str
    window: int | None = None


def obstacle(head_dim: int, value_dim: int, mask: AttentionMask, dtype: str) -> str | None:
    generation = target.current().generation
    largest = 256 if generation >= 9 else 128
    if not target.current().has_cudnn:
        return "cuDNN cannot compile here"
    if generation < 8 or dtype != "bfloat16":
        return "cuDNN needs dtype=bfloat16, on an Ampere GPU or later"
    if head_dim % 8 or head_dim > largest or value_dim != head_dim:
        return f"cuDNN needs keys and values of one size, a multiple of 8 up to {largest}"
    return "its scores have a soft cap" if mask.softcap else mask.beyond_fused_kernels()


def forward(
    call: Call, qkv: Any, bias: Any = None, lengths: Any = (None, None), table: Any = None
) -> list[jax.Array]:
    """The result, and the log of each softmax's denominator, [batch, heads, queries]. `lengths`
    are those of the queries and of the keys, and `table` has each row's pages."""
    operands = _operands(bias, *lengths, None, None, table, table)
    return _library()._dot_product_attention_fwd_impl(
        *qkv, *operands, (), **_settings(call, bias), is_training=True
    )


def backward(call: Call, qkv: Any, bias: Any, *results: jax.Array) -> list[jax.Array]:
    """`results` are the denominators, the output and its gradient."""
    operands = _operands(bias, *[None] * 6)
    return _library()._dot_product_attention_bwd_impl(
        *qkv, *operands, *results, (), **_settings(call, bias)
    )


def _operands(*arrays: Any) -> list[jax.Array]:
    return [jnp.zeros(0, jnp.bfloat16) if array is None else array for array in arrays]


def _settings(call: Call, bias: Any) -> dict[str, Any]:
    return {
        "scale": float(call.scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": _library().MaskType[call.mask_type],
        "layout": _library().AttentionLayout.BTNH.value,
        "sliding_window_length": call.window,
        "score_mod": None,
    }


@functools.cache
def _library() -> Any:
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
