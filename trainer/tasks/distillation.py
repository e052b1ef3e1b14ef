"""The objective of a student, which learns a teacher's distribution of each next token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.protocols import Batch, Metrics
from ..kernels.token_logprobs import for_scored_tokens, target_scores
from .objective import Objective, token_means, without_dropout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(Objective):
    """The divergence between the two, as a mean over scored tokens. Each side's logits exist for
    one chunk of tokens at a time."""

    vocab_size: int
    """The tokenizer's. Either head may be padded beyond it."""
    temperature: float = 1.0
    reverse_share: float = 0.0
    """0 is KL(teacher, student), 1 the reverse; between lies the generalized Jensen-Shannon
    divergence (Agarwal et al., 2024)."""
    text_loss_weight: float = 0.0

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        teacher, weights = companions["teacher"], batch["weights"]
        ours = model.compute_predictions(batch)["hidden"]
        theirs = teacher.compute_predictions(without_dropout(batch))["hidden"]
        our_logits, their_logits = model.logits_function(), teacher.logits_function()

        def score(targets: jax.Array, ours: jax.Array, theirs: jax.Array) -> tuple[jax.Array, ...]:
            logits = our_logits(ours)
            logprobs = (
                jax.nn.log_softmax(x[..., : self.vocab_size] / self.temperature)
                for x in (logits, their_logits(theirs))
            )
            return self._divergence(*logprobs), *target_scores(logits, targets)[:2]

        divergences, losses, correct = for_scored_tokens(
            score, 2 * self.vocab_size, weights, batch["targets"], ours, theirs
        )
        values = {"divergence": divergences, "text_loss": losses, "token_accuracy": correct}
        share = self.text_loss_weight
        values["loss"] = (1 - share) * divergences + share * losses if share else divergences
        return token_means(batch, **values), {"losses": losses, "correct": correct}

    def _divergence(self, student: jax.Array, teacher: jax.Array) -> jax.Array:
        share = self.reverse_share
        if share in (0, 1):
            return _kl(student, teacher) if share else _kl(teacher, student)
        mixture = jnp.logaddexp(teacher + np.log(share), student + np.log1p(-share))
        return share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)


def _kl(first: jax.Array, second: jax.Array) -> jax.Array:
    return (jnp.exp(first) * (first - second)).sum(-1)
