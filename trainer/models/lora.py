"""Folding low-rank adapters into the weights that they adapt."""

import re
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

ADAPTER = r"\.(lora_[ab]|prefix_key|prefix_value)$"
"""The weights that are added to a trained model, and trained in its place."""


def is_adapter(name: str) -> bool:
    return bool(re.search(ADAPTER, name))


def merged(weights: dict[str, Any], scale: float) -> dict[str, Any]:
    """For float32 alone: a narrower type would round much of the update away."""
    result = {name: x for name, x in weights.items() if not name.endswith((".lora_a", ".lora_b"))}
    for name, update in _updates(weights, scale):
        result[name] += update
    return result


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
