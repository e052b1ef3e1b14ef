"""Folding low-rank adapters into the weights that they adapt."""

from typing import Any

import jax.numpy as jnp

ADAPTER = r"\.(lora_[ab]|prefix_key|prefix_value)$"
"""The weights that are added to a trained model, and trained in its place."""


def merged(weights: dict[str, Any], scale: float) -> dict[str, Any]:
    result = dict(weights)
    for module in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        down, up = result.pop(f"{module}.lora_a"), result.pop(f"{module}.lora_b")
        result[f"{module}.kernel"] += scale * jnp.matmul(up, down, precision="highest")
    return result
