"""GRPO (Shao et al., 2024): each answer's advantage within its group, and the update from that."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.protocols import Batch, Metrics
from ..kernels.token_logprobs import for_scored_tokens
from ..kernels.truncation import keep_top_k, keep_top_p
from .objective import Objective, token_means

_MIN_DEVIATION = 1e-4


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampledDistribution:
    """The distribution that the engine samples from, under which the update must score tokens."""

    vocab_size: int
    """The tokenizer's. A head's padding beyond it is never sampled."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0
    banned_tokens: Sequence[int] = ()

    def logprobs(self, model: Any, batch: Batch) -> jax.Array:
        hidden = model.compute_predictions(batch)["hidden"]
        size = model.config.architecture.vocab_size
        targets, weights = batch["targets"], batch["weights"]
        cuts = self.top_k or (self.top_p or 1) < 1 or self.min_p
        if not (cuts or self.banned_tokens or size > self.vocab_size):
            return model.token_logprobs(hidden, targets, weights, self.temperature)
        logits_of = model.logits_function(self.temperature)
        allowed = np.arange(size) < self.vocab_size
        allowed[list(self.banned_tokens)] = False

        def score(targets: jax.Array, hidden: jax.Array) -> tuple[jax.Array]:
            logits, kept = logits_of(hidden), jnp.asarray(allowed)
            if cuts:
                scores = jnp.where(kept, jax.lax.stop_gradient(logits), -jnp.inf)
                kept = jnp.vectorize(self._kept, signature="(v)->(v)")(scores)
            # Rounding, or an earlier update, may have moved a sampled token past the cut-off.
            is_target = jnp.arange(size) == targets[..., None]
            norm = jax.nn.logsumexp(logits, axis=-1, where=kept | is_target)
            return (logits.sum(-1, where=is_target) - norm,)

        return for_scored_tokens(score, size, weights, targets, hidden)[0]

    def _kept(self, scores: jax.Array) -> jax.Array:
        probs = jnp.exp(scores - scores.max())
        probs = keep_top_k(probs, self.top_k) if self.top_k else probs
        probs = keep_top_p(probs, self.top_p) if (self.top_p or 1) < 1 else probs
        return (probs > 0) & (probs >= self.min_p)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupPolicyGradient(Objective):
    """Batches have, for each scored token, its `advantages`, its `loss_weights` and the engine's
    `sampled_logprobs`."""

    distribution: SampledDistribution
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_weight: float = 0.0
    updates: int = 1
    advantage_scale: str = "group"
    """Whose standard deviation divides advantages: the `group`'s, the `batch`'s, or `none`."""
    loss_normalization: str = "token"
    """`token` is a mean over all tokens, `sequence` a mean over answers of each one's mean, and
    `constant` divides each answer's sum by the most tokens that it might have had."""

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_weight)

    @property
    def updates_per_batch(self) -> int:
        return self.updates

    def reference_values(self, model: Any, batch: Batch) -> jax.Array:
        return self.distribution.logprobs(model, batch)

    def compute_loss(self, model: Any, batch: Batch, **companions: Any) -> tuple[Metrics, Batch]:
        logprobs, weights = self.distribution.logprobs(model, batch), batch["weights"]
        log_ratios, advantages = logprobs - batch["sampled_logprobs"], batch["advantages"]
        ratios = jnp.exp(log_ratios)
        is_clipped = jnp.where(
            advantages > 0, ratios > 1 + self.clip_high, ratios < 1 - self.clip_low
        )
        bounded = jax.lax.stop_gradient(jnp.clip(ratios, 1 - self.clip_low, 1 + self.clip_high))
        losses = -advantages * jnp.where(is_clipped, bounded, ratios)
        values = {"clipped": is_clipped & (advantages != 0)}
        if self.kl_weight:
            # The ratio makes this estimate's gradient that of the divergence itself.
            to_reference = batch["reference"] - logprobs
            values["kl"] = ratios * (jnp.expm1(to_reference) - to_reference)
            losses += self.kl_weight * values["kl"]
        values["loss"] = losses * batch["loss_weights"]
        # Only the first update has the weights that the engine sampled with.
        first = weights * (batch["update"][:, None] == 0) if "update" in batch else weights
        gap = token_means({"weights": first}, logprob_gap=abs(log_ratios))
        return token_means(batch, **values) | gap, {}

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """From rewards to advantages, both [prompts, answers]. A missing reward, NaN, gives 0."""
        known = np.ma.masked_invalid(rewards)
        # The mean of equal numbers may round to another, which scaling would then magnify.
        varies = known.max(1, keepdims=True) > known.min(1, keepdims=True)
        centered = (known - known.mean(1, keepdims=True)) * varies
        if self.advantage_scale != "none" and known.count() > 1:
            axis = 1 if self.advantage_scale == "group" else None
            centered /= known.std(axis, ddof=1, keepdims=True) + _MIN_DEVIATION
        return centered.filled(0)

    def token_weights(self, lengths: np.ndarray, max_new_tokens: int) -> np.ndarray:
        """For each answer, given its length, the weight in the loss of one of its tokens."""
        if self.loss_normalization == "sequence":
            return 1 / (np.maximum(lengths, 1) * max(np.count_nonzero(lengths), 1))
        total = (
            lengths.sum() if self.loss_normalization == "token" else lengths.size * max_new_tokens
        )
        return np.full(lengths.shape, 1 / max(total, 1))
