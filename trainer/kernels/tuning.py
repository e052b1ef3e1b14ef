"""Choices that change a model's speed and memory on the current target, but not its results."""

import jax

from . import target

_MOST_UNROLLED_LAYERS = 16
_LARGE_ON_A_CPU = 2**22  # Tokens x width x layers, of which a step keeps some 160 bytes each.


def as_activation(x: jax.Array, dtype: str) -> jax.Array:
    """Accelerators are short of bandwidth; on the CPU each conversion is the larger cost."""
    return x if target.current().is_cpu else x.astype(dtype)


def scans_layers(count: int) -> bool:
    """On the CPU a scan copies each layer's weights, and compiles no sooner."""
    return count > _MOST_UNROLLED_LAYERS and not target.current().is_cpu


def recomputes_elementwise(activations: int) -> bool:
    """On the CPU, elementwise work is as quickly done again as fetched. That saves a third of
    the memory but compiles slower, so small steps do without."""
    return target.current().is_cpu and activations > _LARGE_ON_A_CPU


def microbatch_tokens(width: int, tokens_for_an_expert_tile: int) -> int | None:
    """On the CPU, microbatches that stay in the cache are faster and take less memory."""
    if not target.current().is_cpu:
        return None
    return max(512, 2**18 // width, tokens_for_an_expert_tile)
