"""A text model with a linear head in place of its output table: a classifier, or a reward model."""

import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.protocols import Batch, Metrics
from ..kernels.matmul import linear
from ..layers import Linear, weight
from .answers import sum_by_answer
from .encoder import Encoder
from .transformer import Transformer

HEAD = r"^head(_bias)?$"
"""The weights that depend on the labels."""
ADDED = rf"{HEAD}|^pooler\."
"""All those that a classifier has beyond its language model. They are trained beside adapters."""


def is_added(name: str) -> bool:
    return bool(re.search(ADDED, name))


class Classifier(Transformer):
    """Reads each sequence at the one token that has a weight. Batches are those of
    `data.text.groups`."""

    labels: tuple[str, ...] = ()
    """The name of each output."""
    pad_id: int | None = None
    """As in Transformers, a sequence is read at its last token that is not this one."""

    def setup(self) -> None:
        super().setup()
        shape = len(self.labels), self.config.architecture.model_dim
        self.head = weight(self, "head", shape, (None, "embed"), self.config.init_std)

    def scores(self, batch: Batch) -> jax.Array:
        """[batch, examples, answers, labels], and zero where there is no sequence."""
        return self._scores(jnp.float32(self.compute_predictions(batch)["hidden"]), batch)

    def predict(self, batch: Batch) -> Batch:
        """For rows of one sequence each."""
        return {"logits": self.scores(batch)[:, 0, 0]}

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        """An objective gives the loss. This only serves to create the weights."""
        return {"loss": (predictions["hidden"].sum(), 1)}, {}

    def _scores(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        return linear(sum_by_answer(hidden, batch), self.head, "float32")

    @nn.nowrap
    def _table(self, name: str) -> Any:
        return None if name == "unembedding" else super()._table(name)

    @nn.nowrap
    def without_head(self) -> Transformer:
        """The language model with the same layers."""
        kind: Any = next(base for base in type(self).__mro__ if not issubclass(base, Classifier))
        return kind(self.config)


class EncoderClassifier(Classifier, Encoder):
    """Reads each sequence at its first token, through a dense layer and tanh."""

    def setup(self) -> None:
        super().setup()
        self.pooler = Linear(self.arch.model_dim, ("embed", None), True, self.config.init_std)
        self.offsets = weight(self, "head_bias", (len(self.labels),))

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        return {"loss": (self.pooler(predictions["hidden"]).sum(), 1)}, {}

    def _scores(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        is_first = (batch["positions"] == 0) & (batch["segment_ids"] > 0)
        pooled = jnp.tanh(self.pooler(sum_by_answer(hidden, batch | {"weights": is_first})))
        scores = linear(pooled, self.head, "float32") + self.offsets
        return jnp.where(batch["lengths"][..., None] > 0, scores, 0)

    @nn.nowrap
    def _has_token_head(self) -> bool:
        return False


@functools.cache
def classifier_of(model: type[Transformer]) -> type[Classifier]:
    """The classifier on the layers of that class."""
    if model is Encoder:
        return EncoderClassifier
    head = EncoderClassifier if issubclass(model, Encoder) else Classifier
    names = {"__module__": model.__module__, "__qualname__": f"{model.__qualname__}Classifier"}
    return type(f"{model.__name__}Classifier", (head, model), names)
