"""The objective of an encoder-decoder, whose rows hold several examples."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from ..core.protocols import Batch, Metrics
from ..models.answers import sum_by_answer
from .objective import Objective


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetPrediction(Objective):
    """The model's own loss, with results for each example."""

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        metrics, by_token = model.compute_loss(model.compute_predictions(batch), batch)
        losses, correct = (
            sum_by_answer(jnp.float32(by_token[name]), batch)[..., 0]
            for name in ("losses", "correct")
        )
        counts = batch["lengths"][..., 0]
        tokens = sum((batch[f"{side}segment_ids"] > 0).sum() for side in ("", "source_"))
        return metrics | {"tokens": (tokens, 1)}, {
            "loss": losses / jnp.maximum(counts, 1),
            "weight": jnp.int32(counts),
            "exact_match": correct == counts,
        }
