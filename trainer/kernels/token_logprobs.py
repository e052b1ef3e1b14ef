"""The output projection and each target's loss, a chunk of tokens at a time.

The logits of a whole batch are never held. Chunks without weight, such as prompts and padding, are
skipped, except on a GPU. `token_scores` is the reference, for any function that gives logits.
`fused_token_scores`, for a plain matrix, takes the gradient while the logits are still there.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.arithmetic import cdiv
from . import target, tuning
from .cpu import matmul as cpu_matmul
from .cpu import rows as cpu
from .matmul import add_product, linear, matmul
from .quantized import Matrix, dequantized

_LOGITS_IN_A_CPU_CHUNK = 2**23
_MIN_TOKENS_IN_A_CPU_CHUNK = 256
_TOKENS_IN_AN_ACCELERATOR_CHUNK = 8192


class TokenScores(NamedTuple):
    """All but `total` are [batch, time], and zero where there is no weight."""

    total: jax.Array
    """The weighted sum of the losses."""
    losses: jax.Array
    correct: jax.Array
    """Whether the target is the likeliest token."""
    log_normalizers: Any = None
    """The log of the softmax's denominator. The fused form does not give it."""


def token_scores(
    logits_of: Callable[[jax.Array], jax.Array],
    vocab_size: int,
    hidden: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> TokenScores:
    """`hidden` is [batch, time, width]. The backward pass computes each chunk's logits again."""

    def score(targets: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
        return target_scores(logits_of(x).astype(jnp.float32), targets)

    found = for_scored_tokens(score, vocab_size, weights, targets, hidden)
    return TokenScores((found[0] * weights).sum(), *found)


def target_scores(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
    """The last three fields of `TokenScores`."""
    norm = jax.nn.logsumexp(logits, axis=-1)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return norm - chosen, chosen == logits.max(-1), norm


def for_scored_tokens(
    score: Callable[..., tuple[jax.Array, ...]], vocab_size: int, weights: Any, *arrays: jax.Array
) -> list[jax.Array]:
    """Gives `score` a chunk of tokens of each array, [batch, time, ...], at a time. Its results
    are [batch, time], and become zero where there is no weight."""

    def masked(weight: jax.Array, *part: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.where(weight != 0, x, jnp.zeros_like(x)) for x in score(*part))

    def skip(*part: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(masked, *part))

    @jax.checkpoint
    def score_chunk(part: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuning.skipping((part[0] != 0).any(), masked, skip, *part)

    def run(chunk: int, *arrays: jax.Array) -> tuple[Any, list[jax.Array]]:
        parts = tuple(x.reshape(len(x), -1, chunk, *x.shape[2:]).swapaxes(0, 1) for x in arrays)
        found = jax.lax.map(score_chunk, parts)
        return None, [x.swapaxes(0, 1).reshape(len(weights), -1) for x in found]

    return _in_chunks(run, vocab_size, jnp.asarray(weights), *arrays)[1]


def fused_token_scores(
    hidden: jax.Array, table: Matrix, targets: jax.Array, weights: jax.Array, dtype: str
) -> TokenScores:
    """`table` is [vocabulary, width]. A gradient through `total` costs no second pass."""

    def on_own_tokens(hidden: Any, table: Any, targets: Any, weights: Any) -> TokenScores:
        table = axes.constrain(table, "vocab", None)

        def run(chunk: int, weights: Any, targets: Any, hidden: Any) -> tuple[Any, list[Any]]:
            total, *per_token = _scores(dtype, chunk, hidden, table, targets, weights)
            return total, per_token

        total, per_token = _in_chunks(run, len(table), weights, targets, hidden)
        return TokenScores(total.reshape(1, 1), *per_token)

    tokens = axes.spec_of(targets.shape, "batch", "scored_length")
    inputs = tokens, PartitionSpec(), tokens, tokens
    hidden = tuning.for_transfer(hidden, dtype)
    table = tuning.weight_for_transfer(dequantized(table), dtype, "vocab", "embed")
    scores = axes.per_shard(on_own_tokens, inputs, tokens)(hidden, table, targets, weights)
    return scores._replace(total=scores.total.sum())


def _in_chunks(
    run: Callable[..., tuple[Any, list[Any]]], vocab_size: int, weights: jax.Array, *arrays: Any
) -> tuple[Any, list[Any]]:
    """Calls `run` with a chunk's length, and with the weighted tokens at the front of each row.
    It returns a total, and arrays with a value for each token."""
    batch, length = weights.shape
    chunks = cdiv(length, _chunk_length(batch, vocab_size))
    chunk = cdiv(length, chunks)
    if chunks == 1:
        return run(chunk, weights, *arrays)
    padded = [
        jnp.pad(x, [(0, 0), (0, chunks * chunk - length)] + [(0, 0)] * (x.ndim - 2))
        for x in (weights, *arrays)
    ]
    if target.current().branches_on_the_host:  # No chunk will be skipped.
        total, per_token = run(chunk, *padded)
        return total, jax.tree.map(lambda x: x[:, :length], per_token)
    order = jnp.argsort(padded[0] == 0, axis=1, stable=True)
    take = jax.vmap(lambda row, indices: row.at[indices].get(unique_indices=True))
    total, per_token = run(chunk, *(take(x, order) for x in padded))
    back = jnp.argsort(order, axis=1)[:, :length]
    return total, jax.tree.map(lambda x: take(x, back), per_token)


def _chunk_length(batch: int, vocab_size: int) -> int:
    tokens = _TOKENS_IN_AN_ACCELERATOR_CHUNK
    if target.current().is_cpu:
        tokens = max(_LOGITS_IN_A_CPU_CHUNK // vocab_size, _MIN_TOKENS_IN_A_CPU_CHUNK)
    return max(1, tokens * axes.open_axes().get("tensor", 1) // batch)


def _sweep(
    dtype: str,
    chunk: int,
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    wanted: tuple[bool, bool] = (False, False),
    scored: jax.Array | None = None,
) -> tuple[TokenScores, tuple[Any, Any]]:
    """Also computes the `wanted` gradients, of `hidden` and `table`, while the logits are there.
    Where `scored` is given, it tells how far each row must be read, since a weight may be zero."""
    narrow, result = tuning.for_transfer(table, dtype), tuning.transfer_dtype(dtype)

    def add_chunk(start: Any, size: int, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        losses, correct, d_hidden, d_table = carry
        x, token, weight = (
            jax.lax.dynamic_slice_in_dim(array, start, size, axis=1).reshape(-1, *array.shape[2:])
            for array in (hidden, targets, weights)
        )

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            part = part.reshape(len(whole), size, *whole.shape[2:])
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

        loss, is_best, d_logits = cross_entropy(
            linear(x, narrow, dtype), token, weight if any(wanted) else None
        )
        losses = put(losses, jnp.where(weight != 0, loss, 0))
        correct = put(correct, is_best & (weight != 0))
        if wanted[0]:
            d_hidden = put(d_hidden, matmul("nv,vd->nd", d_logits, narrow, dtype, result))
        if wanted[1]:
            d_table = add_product(d_table, "nv,nd->vd", d_logits, x, dtype)
        return losses, correct, d_hidden, d_table

    carry = (
        jnp.zeros(targets.shape),
        jnp.zeros(targets.shape, bool),
        jnp.zeros(hidden.shape, result) if wanted[0] else None,
        jnp.zeros(table.shape) if wanted[1] else None,
    )

    def add_chunks(first: Any, size: int, count: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        return jax.lax.fori_loop(0, count, lambda n, c: add_chunk(first + n * size, size, c), carry)

    needed = ((weights if scored is None else scored) != 0).sum(1).max()
    small = max(1, chunk // 8)
    if chunk == targets.shape[1]:
        carry = add_chunk(0, chunk, carry)
    elif target.current().branches_on_the_host:
        carry = add_chunks(0, chunk, targets.shape[1] // chunk, carry)
    elif wanted[1]:  # Each chunk adds to the whole of the table's gradient, so none is small.
        carry = add_chunks(0, chunk, cdiv(needed, chunk), carry)
    else:
        whole = (needed + chunk // 4) // chunk
        carry = add_chunks(0, chunk, whole, carry)
        carry = add_chunks(whole * chunk, small, cdiv(needed - whole * chunk, small), carry)
    losses, correct, d_hidden, d_table = carry
    return TokenScores((losses * weights).sum(), losses, correct), (d_hidden, d_table)


def cross_entropy(logits: jax.Array, targets: jax.Array, weights: Any) -> tuple[Any, ...]:
    """For each row of `logits`: its loss, whether its target is the likeliest and, with `weights`,
    the gradient of the weighted loss."""
    if cpu_matmul.takes(logits):
        return cpu.cross_entropy(logits, targets, weights)
    best, norm = _largest_and_total(logits)
    chosen, gradient = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0], None
    if weights is not None:
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        gradient = jnp.exp(logits - best[:, None]) * (weights / norm)[:, None]
        gradient -= is_target * weights[:, None]
    return jnp.log(norm) + best - chosen, chosen == best, gradient


def _largest_and_total(logits: jax.Array) -> Any:
    """Each row's largest logit, and the sum of its exponentials relative to that one. A GPU is
    short of bandwidth, not arithmetic, so there they come from one pass."""
    if target.current().platform != "gpu":
        best = logits.max(-1)
        return best, jnp.exp(logits - best[:, None]).sum(-1)

    def merge(first: Any, second: Any) -> Any:
        is_first = first[0] > second[0]
        fade = jnp.exp(-jnp.abs(first[0] - second[0]))
        total = jnp.where(is_first, first[1] + fade * second[1], second[1] + fade * first[1])
        return jnp.maximum(first[0], second[0]), total

    start = jnp.float32(-1e30), jnp.float32(0)
    return jax.lax.reduce((logits, jnp.ones_like(logits)), start, merge, [1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scores(dtype: str, chunk: int, *arrays: Any) -> TokenScores:
    return _sweep(dtype, chunk, *arrays)[0]


def _forward(dtype: str, chunk: int, *arguments: Any) -> tuple[TokenScores, Any]:
    hidden, table, targets, weights = arguments
    arrays = hidden.value, table.value, targets.value, weights.value
    scores, gradients = _sweep(dtype, chunk, *arrays, (hidden.perturbed, table.perturbed))
    return scores, (gradients, arrays, scores.losses if weights.perturbed else None)


def _backward(dtype: str, chunk: int, saved: Any, outer: TokenScores) -> tuple[Any, ...]:
    gradients, (hidden, table, targets, weights), losses = saved
    scale = 0.0 if isinstance(outer.total, SymbolicZero) else outer.total
    if isinstance(outer.losses, SymbolicZero):
        gradients = jax.tree.map(lambda gradient: gradient * scale, gradients)
    elif gradients[1] is None and gradients[0] is not None:  # Each token's can still be scaled.
        factors = scale + outer.losses / jnp.where(weights != 0, weights, 1)
        gradients = gradients[0] * factors[..., None], None
    else:  # Each token's share of the table's is known only now, so the logits are computed again.
        shares = scale * weights + jnp.where(weights != 0, outer.losses, 0)
        wanted = gradients[0] is not None, gradients[1] is not None
        gradients = _sweep(dtype, chunk, hidden, table, targets, shares, wanted, weights)[1]
    pairs = zip(gradients, (hidden, table), strict=True)
    gradients = [None if d is None else d.astype(x.dtype) for d, x in pairs]
    return *gradients, None, None if losses is None else losses * scale


_scores.defvjp(_forward, _backward, symbolic_zeros=True)
