"""Objectives on pairs of a chosen and a rejected answer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..core.protocols import Batch, Metrics
from ..models.answers import sum_by_answer
from .objective import Objective, example_means, token_logprobs


@dataclasses.dataclass(frozen=True, kw_only=True)
class DirectPreference(Objective):
    """DPO (Rafailov et al., 2023). An answer's reward is `beta` times the log of how much likelier
    it has become."""

    beta: float = 0.1
    loss: str = "sigmoid"
    """Or `length_normalized`, or `ipo` (Azar et al., 2023). Both take means over tokens."""

    def reference_values(self, model: Any, batch: Batch) -> jax.Array:
        return sum_by_answer(token_logprobs(model, batch), batch)

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        logprobs = self.reference_values(model, batch)
        log_ratios = logprobs - batch["reference"]
        if self.loss != "sigmoid":
            log_ratios /= jnp.maximum(batch["lengths"], 1)
        margins = log_ratios[..., 0] - log_ratios[..., 1]
        if self.loss == "ipo":
            losses = jnp.square(margins - 0.5 / self.beta)
        else:
            losses = -jax.nn.log_sigmoid(self.beta * margins)
        metrics, outputs = _compared(batch, losses, self.beta * log_ratios)
        sides = {"chosen_logprob": logprobs[..., 0], "rejected_logprob": logprobs[..., 1]}
        return metrics | example_means(batch, **sides), outputs | sides


@dataclasses.dataclass(frozen=True, kw_only=True)
class BradleyTerry(Objective):
    """Trains a `Classifier` with one output to give the chosen answer the higher reward, by
    the pair's margin if it has one (Touvron et al., 2023)."""

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        rewards = model.scores(batch)[..., 0]
        lead = rewards[..., 0] - rewards[..., 1] - batch["margins"]
        return _compared(batch, -jax.nn.log_sigmoid(lead), rewards)


def _compared(batch: Batch, losses: jax.Array, rewards: jax.Array) -> tuple[Metrics, Batch]:
    chosen, rejected = jnp.unstack(rewards, axis=-1)
    outputs = {"loss": losses, "chosen_reward": chosen, "rejected_reward": rejected}
    further = {"preference_accuracy": chosen > rejected, "reward_margin": chosen - rejected}
    return example_means(batch, **outputs, **further), outputs
