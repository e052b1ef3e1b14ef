"""The objective of a classifier."""

import dataclasses
from typing import Any

import optax

from ..core.protocols import Batch, Metrics
from .objective import Objective, example_means


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Objective):
    """Cross-entropy, as a mean over texts."""

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        logits, labels = model.scores(batch)[:, :, 0], batch["labels"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        metrics = example_means(batch, loss=losses, accuracy=logits.argmax(-1) == labels)
        return metrics, {"loss": losses, "logits": logits}
