"""Rows that hold several prompts, each with its answers."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core import code
from ..core.protocols import Batch
from ..layers import Attention
from .decoder import Decoder


def can_share_prompts(model: nn.Module) -> bool:
    """An author's layer may mix neighbouring tokens, and would then take the end of one answer for
    what comes before the next."""
    if not isinstance(model, Decoder) or any(
        map(model.overrides, ("__call__", "compute_predictions"))
    ):
        return False
    ropes = [layer.rope for layer in model.config.layers_of(Attention)]
    are_ours = (
        type(x).__module__.startswith(f"{code.PACKAGE}.") for x in model.config.layers_of(nn.Module)
    )
    return all(are_ours) and not any(getattr(rope, "depends_on_length", False) for rope in ropes)


def sum_by_answer(values: jax.Array, batch: Batch) -> jax.Array:
    """Adds `values`, [batch, time, ...], over the scored tokens of each answer. The result is
    [batch, examples, answers, ...], as `batch["lengths"]` is."""
    rows, examples, answers = batch["lengths"].shape
    slots = jnp.where(batch["weights"] != 0, batch["answer_ids"], -1)
    owns = jax.nn.one_hot(slots, examples * answers, dtype=values.dtype)
    # A product adds in a fixed order. On a GPU, a scatter would not.
    sums = jnp.einsum("bta,bt...->ba...", owns, values, precision="highest")
    return sums.reshape(rows, examples, answers, *values.shape[2:])
