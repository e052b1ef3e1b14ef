"""A decoder with a linear head in place of its output table: a classifier, or a reward model."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.protocols import Batch, Metrics
from ..kernels.matmul import linear
from ..layers import weight
from .answers import sum_by_answer
from .decoder import Decoder


class Classifier(Decoder):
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
        hidden = self.compute_predictions(batch)["hidden"]
        return linear(sum_by_answer(jnp.float32(hidden), batch), self.head, "float32")

    def predict(self, batch: Batch) -> Batch:
        """For rows of one sequence each."""
        return {"logits": self.scores(batch)[:, 0, 0]}

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        """An objective gives the loss. This only serves to create the weights."""
        return {"loss": (predictions["hidden"].sum(), 1)}, {}

    @nn.nowrap
    def _table(self, name: str) -> Any:
        return None if name == "unembedding" else super()._table(name)

    @nn.nowrap
    def without_head(self) -> Decoder:
        """The language model with the same layers."""
        kind: Any = next(base for base in type(self).__mro__ if not issubclass(base, Classifier))
        return kind(self.config)


@functools.cache
def classifier_of(decoder: type[Decoder]) -> type[Classifier]:
    """For a family that has a decoder of its own."""
    if decoder is Decoder:
        return Classifier
    names = {"__module__": decoder.__module__, "__qualname__": f"{decoder.__qualname__}Classifier"}
    return type(f"{decoder.__name__}Classifier", (Classifier, decoder), names)
