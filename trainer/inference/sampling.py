"""From logits to tokens. Every setting is an array, so none of them causes a compilation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arithmetic import cdiv
from ..kernels import target
from ..kernels.truncation import keep_top_k, keep_top_p
from .settings import MAX_TOP_LOGPROBS, Sampling

_ALLOWED, _BANNED, _ENDING = 0, 1, 2
_BLOCK = 256


class Rates(NamedTuple):
    """A request's settings that are real numbers."""

    temperature: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any


class Counts(NamedTuple):
    """A request's settings that are whole numbers."""

    top_k: Any
    prompt_length: Any
    least_length: Any
    top_logprobs: Any
    logprobs_as_sampled: Any


class Slot(NamedTuple):
    """What sampling knows of one request; in the decode state, of all slots, along a first axis."""

    key: Any
    packed_rates: Any
    packed_counts: Any
    """`Rates` and `Counts` are one array each, since every argument slows a dispatch."""
    token_rules: Any
    history: Any

    @property
    def rates(self) -> Rates:
        return Rates(*jnp.unstack(self.packed_rates, axis=-1))

    @property
    def counts(self) -> Counts:
        return Counts(*jnp.unstack(self.packed_counts, axis=-1))


class Sampled(NamedTuple):
    """The token chosen for each row, and the likeliest ones in its place."""

    tokens: Any
    logprobs: Any
    """Under the model itself, before any penalty, temperature or cut-off, unless the request has
    `logprobs_as_sampled`."""
    top_tokens: Any
    top_logprobs: Any


def make_slot(
    sampling: Sampling,
    key: Sequence[int],
    tokens: Sequence[int],
    prompt_length: int,
    context: int,
    vocab_size: int,
    real_vocab_size: int,
) -> Slot:
    rules = np.full(vocab_size, _ALLOWED, np.uint8)
    rules[sampling.eos_ids or []] = _ENDING
    rules[sampling.banned_tokens] = rules[real_vocab_size:] = _BANNED
    history = np.zeros(context, np.int32)
    history[: len(tokens)] = tokens
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    least_length = min(prompt_length + sampling.min_new_tokens, context)
    rates = Rates(sampling.temperature, sampling.top_p or 1, sampling.min_p, *penalties)
    counts = Counts(
        sampling.top_k or 0,
        prompt_length,
        least_length,
        sampling.top_logprobs,
        sampling.logprobs_as_sampled,
    )
    packed = np.array(rates, np.float32), np.array(counts, np.int32)
    return Slot(np.array(key, np.uint32), *packed, rules, history)


def is_elaborate(sampling: Sampling) -> bool:
    """Whether it needs penalties, top-k, top-p or top log-probabilities, which are costly."""
    penalizes = sampling.frequency_penalty or sampling.presence_penalty
    cuts = sampling.temperature > 0 and (sampling.top_k or (sampling.top_p or 1) < 1)
    return bool(penalizes or sampling.repetition_penalty != 1 or cuts or sampling.top_logprobs)


def sample(
    logits: jax.Array,
    slots: Slot,
    slot_of_row: jax.Array,
    positions: jax.Array,
    masks: Any = None,
    elaborate: bool | None = None,
) -> Sampled:
    """Chooses the token after `positions` for each row of `logits`. Rows of padding come last,
    and name a slot beyond the last. `masks` has a bit for each token that a row may take.
    `elaborate` tells whether `is_elaborate` holds for any row, if the host knows that."""
    rates, counts = jax.tree.map(lambda x: x[slot_of_row], (slots.rates, slots.counts))
    random = rates.temperature > 0
    subtracts = (rates.frequency_penalty != 0) | (rates.presence_penalty != 0)
    needs = _Needs(
        penalties=(rates.repetition_penalty != 1) | subtracts,
        randomness=random,
        top_k=random & (counts.top_k > 0),
        top_p=random & (rates.top_p < 1),
        top_logprobs=counts.top_logprobs > 0,
    )

    def one_row(
        needs: _Needs, logits: jax.Array, index: jax.Array, position: jax.Array, mask: Any
    ) -> Sampled:
        slot = jax.tree.map(lambda x: x[index], slots)
        if mask is not None:
            is_open = jnp.unpackbits(mask, count=len(logits), bitorder="little")
            slot = slot._replace(token_rules=jnp.where(is_open, slot.token_rules, _BANNED))
        return _sample_row(needs, logits, slot, position)

    if target.current().is_cpu:  # A row fits in the cache, and pays only for its own settings.
        rows = needs, logits, slot_of_row, positions, masks

        def add_row(index: jax.Array, sampled: Sampled) -> Sampled:
            row = one_row(*jax.tree.map(lambda x: x[index], rows))
            return jax.tree.map(lambda whole, part: whole.at[index].set(part), sampled, row)

        column, top = jnp.zeros(len(logits)), jnp.zeros((len(logits), _top_count(logits)))
        empty = Sampled(column.astype(jnp.int32), column, top.astype(jnp.int32), top)
        return jax.lax.fori_loop(0, (slot_of_row < len(slots.key)).sum(), add_row, empty)
    shared = jax.tree.map(jnp.any, needs)
    if elaborate is not None:
        shared = _Needs(*[elaborate] * len(needs))._replace(randomness=True)
    return jax.vmap(functools.partial(one_row, shared))(logits, slot_of_row, positions, masks)


class _Needs(NamedTuple):
    """Which costly stages to run. Running one that is not needed changes nothing."""

    penalties: Any
    randomness: Any
    top_k: Any
    top_p: Any
    top_logprobs: Any


def _when(is_needed: Any, stage: Callable[..., Any], otherwise: Any, *inputs: Any) -> Any:
    if isinstance(is_needed, bool):
        return (stage if is_needed else otherwise)(*inputs)
    return jax.lax.cond(is_needed, stage, otherwise, *inputs)


def _sample_row(needs: _Needs, logits: jax.Array, slot: Slot, position: jax.Array) -> Sampled:
    too_short = position + 1 < slot.counts.least_length
    barred = (slot.token_rules == _BANNED) | ((slot.token_rules == _ENDING) & too_short)
    allowed = jnp.where(barred, -jnp.inf, logits)
    scores = _when(needs.penalties, _penalize, lambda x, *_: x, allowed, slot, position)
    likeliest = _choose(scores, jnp.max, 0, 0)[0], jnp.float32(0)
    drawn = _when(needs.randomness, lambda: _draw(needs, scores, slot, position), lambda: likeliest)
    token, as_sampled = jax.tree.map(
        functools.partial(jnp.where, slot.rates.temperature > 0), drawn, likeliest
    )

    count = _top_count(logits)
    top_logits, top_tokens = _when(
        needs.top_logprobs,
        lambda: tuple(jax.lax.top_k(allowed, count)),
        lambda: (jnp.zeros(count), jnp.zeros(count, jnp.int32)),
    )
    norm = jax.nn.logsumexp(logits)
    logprob = jnp.where(slot.counts.logprobs_as_sampled, as_sampled, logits[token] - norm)
    return Sampled(token, jnp.where(jnp.isnan(norm), norm, logprob), top_tokens, top_logits - norm)


def score(logits: jax.Array, targets: jax.Array, with_top: Any) -> Sampled:
    """As if `targets` had been sampled from `logits`, both with rows and time as first axes."""
    rows, count = logits.reshape(targets.size, -1), _top_count(logits)
    top_logits, top_tokens = _when(
        with_top,
        lambda: tuple(jax.lax.top_k(rows, count)),
        lambda: (jnp.zeros((len(rows), count)), jnp.zeros((len(rows), count), jnp.int32)),
    )
    norm = jax.nn.logsumexp(rows, -1, keepdims=True)
    chosen = jnp.take_along_axis(rows, targets.reshape(-1, 1), -1)
    scored = Sampled(targets.ravel(), (chosen - norm)[:, 0], top_tokens, top_logits - norm)
    return jax.tree.map(lambda x: x.reshape(*targets.shape, *x.shape[1:]), scored)


def _top_count(logits: jax.Array) -> int:
    return min(MAX_TOP_LOGPROBS, logits.shape[-1])


def _penalize(scores: jax.Array, slot: Slot, position: jax.Array) -> jax.Array:
    """Repetition counts the prompt too; frequency and presence, only what was generated."""
    rates = slot.rates
    repetition = rates.repetition_penalty
    index = jnp.arange(len(slot.history))
    so_far = index <= position
    seen = jnp.zeros(len(scores)).at[slot.history].add(so_far) > 0
    generated = (
        jnp.zeros(len(scores)).at[slot.history].add(so_far & (index >= slot.counts.prompt_length))
    )
    scores = jnp.where(
        seen, jnp.where(scores > 0, scores / repetition, scores * repetition), scores
    )
    return scores - rates.frequency_penalty * generated - rates.presence_penalty * (generated > 0)


def _draw(needs: _Needs, scores: jax.Array, slot: Slot, position: jax.Array) -> tuple[Any, Any]:
    """A token and its log-probability, after temperature, then top-k, top-p and min-p. The noise
    depends only on the request's key and on how many tokens it has generated."""
    rates = slot.rates
    temperature, top_p, min_p = rates.temperature, rates.top_p, rates.min_p
    top_k = slot.counts.top_k
    probs = jnp.exp((scores - scores.max()) / jnp.maximum(temperature, 1e-20))

    def cut_to_k(probs: jax.Array) -> jax.Array:
        return jnp.where(top_k > 0, keep_top_k(probs, top_k), probs)

    def cut_to_p(probs: jax.Array) -> jax.Array:
        return jnp.where(top_p < 1, keep_top_p(probs, top_p), probs)

    probs = _when(needs.top_k, cut_to_k, lambda probs: probs, probs)
    probs = _when(needs.top_p, cut_to_p, lambda probs: probs, probs)
    kept = jnp.where(probs >= min_p, jnp.log(probs), -jnp.inf)
    key = jax.random.wrap_key_data(slot.key, impl="threefry2x32")
    noise = jax.random.gumbel(
        jax.random.fold_in(key, position + 1 - slot.counts.prompt_length),
        (_BLOCK + cdiv(len(scores), _BLOCK),),
    )
    token, blocks = _choose(kept, jax.nn.logsumexp, noise[_BLOCK:], noise[:_BLOCK])
    return token, kept[token] - jax.nn.logsumexp(blocks)


def _choose(
    scores: jax.Array, summarize: Any, block_noise: Any, token_noise: Any
) -> tuple[Any, Any]:
    """Picks a block of tokens, then a token in it. With Gumbel noise and `logsumexp` that is an
    exact sample, from a few hundred random numbers instead of one for each token. Also returns each
    block's summary."""
    blocks = jnp.pad(scores, (0, -len(scores) % _BLOCK), constant_values=-jnp.inf).reshape(
        -1, _BLOCK
    )
    summaries = summarize(blocks, axis=1)
    block = jnp.argmax(summaries + block_noise)
    return block * _BLOCK + jnp.argmax(blocks[block] + token_noise), summaries
