"""Folding low-rank adapters into the weights that they adapt."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ..kernels.quantized import dequantized

TABLES = ("embedding", "unembedding")
ADAPTER = r"\.(lora_[ab]|prefix_key|prefix_value)$|^new_(un)?embedding$"
"""The weights that are added to a trained model, and trained in its place."""


def is_adapter(name: str) -> bool:
    return bool(re.search(ADAPTER, name))


def merged(weights: dict[str, Any], scale: float) -> dict[str, Any]:
    """For float32 alone: a narrower type would round much of the update away."""
    result = {name: x for name, x in weights.items() if not name.endswith((".lora_a", ".lora_b"))}
    for name, update in _updates(weights, scale):
        result[name] += update
    return result


def with_new_rows(weights: dict[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    """What was learned for `tokens` beside frozen tables, added into those."""
    result = dict(weights)
    for table in TABLES:
        if f"new_{table}" in result:
            result[table] = plus_rows(result[table], result.pop(f"new_{table}"), tokens)
    return result


def plus_rows(table: Any, rows: Any, tokens: Sequence[int]) -> Any:
    return jnp.float32(dequantized(table)).at[jnp.array(tokens)].add(rows)


def surviving_share(weights: dict[str, Any], scale: float, dtype: str) -> float:
    """Of the update's squared size, what is not lost when the merged weights are rounded."""
    lost = whole = 0.0
    for name, update in _updates(weights, scale):
        before, after = (
            x.astype(dtype).astype(jnp.float32) for x in (weights[name], weights[name] + update)
        )
        lost += float(jnp.square(after - before - update).sum())
        whole += float(jnp.square(update).sum())
    return max(0.0, 1 - lost / whole) if whole else 1.0


def _updates(weights: dict[str, Any], scale: float) -> Iterator[tuple[str, Any]]:
    for module in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        down, up = weights[f"{module}.lora_a"], weights[f"{module}.lora_b"]
        yield f"{module}.kernel", scale * jnp.matmul(up, down, precision="highest")
