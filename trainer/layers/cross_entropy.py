"""The output projection and its cross-entropy, a chunk at a time.

The logits of a whole batch are never held, and chunks without weight, such as prompts and
padding, are never computed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes, hardware
from .linear import project
from .products import product

_LOGITS_IN_A_CPU_CHUNK = 2**23
_LEAST_TOKENS_IN_A_CPU_CHUNK = 256
_TOKENS_IN_AN_ACCELERATOR_CHUNK = 8192


class Scores(NamedTuple):
    total: jax.Array
    """The weighted sum of the losses; the only field that has a gradient."""
    losses: jax.Array
    correct: jax.Array
    """Whether the target is the likeliest token. Like `losses`, zero where there is no weight."""


def cross_entropy(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, dtype: str
) -> Scores:
    """`hidden` is [batch, time, width], `table` [vocab, width], and the others [batch, time]."""

    def on_own_tokens(*arrays: jax.Array) -> Scores:
        scores = _chunked(dtype, *arrays)
        return scores._replace(total=scores.total.reshape(1, 1))

    tokens = axes.spec_of(targets.shape, "batch", "scored_length")
    inputs = tokens, PartitionSpec(), tokens, tokens
    scores = axes.per_shard(on_own_tokens, inputs, tokens)(hidden, table, targets, weights)
    return scores._replace(total=scores.total.sum())


def _chunked(
    dtype: str, hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array
) -> Scores:
    batch, length = targets.shape
    table = axes.constrain(table, "vocab", None)
    chunks = -(-length // _chunk_length(batch, len(table)))
    chunk = -(-length // chunks)
    if chunks == 1:
        return _scores(dtype, chunk, hidden, table, targets, weights)

    # Weighted positions move to the front of their own row.
    padded = [
        jnp.pad(x, [(0, 0), (0, chunks * chunk - length)] + [(0, 0)] * (x.ndim - 2))
        for x in (hidden, targets, weights)
    ]
    order = jnp.argsort(padded[2] == 0, axis=1, stable=True)
    take = jax.vmap(lambda row, indices: row.at[indices].get(unique_indices=True))
    hidden, targets, weights = (take(x, order) for x in padded)
    total, losses, correct = _scores(dtype, chunk, hidden, table, targets, weights)
    back = jnp.argsort(order, axis=1)[:, :length]
    return Scores(total, take(losses, back), take(correct, back))


def _chunk_length(batch: int, vocab_size: int) -> int:
    tokens = _TOKENS_IN_AN_ACCELERATOR_CHUNK
    if hardware.on_cpu():
        tokens = max(_LOGITS_IN_A_CPU_CHUNK // vocab_size, _LEAST_TOKENS_IN_A_CPU_CHUNK)
    return max(1, tokens * axes.open_axes().get("tensor", 1) // batch)


def _sweep(
    dtype: str,
    chunk: int,
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    wanted: tuple[bool, bool] = (False, False),
) -> tuple[Scores, tuple[Any, Any]]:
    """Also computes the `wanted` gradients, of `hidden` and `table`, while the logits are there."""
    narrow = table.astype(dtype)

    def add_chunk(start: Any, size: int, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        losses, correct, d_hidden, d_table = carry
        x, target, weight = (
            jax.lax.dynamic_slice_in_dim(array, start, size, axis=1).reshape(-1, *array.shape[2:])
            for array in (hidden, targets, weights)
        )

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            part = part.reshape(len(whole), size, *whole.shape[2:])
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

        logits = project(x, narrow, dtype)
        best = logits.max(-1)
        chosen = jnp.take_along_axis(logits, target[:, None], axis=1)[:, 0]
        exponentials = jnp.exp(logits - best[:, None])
        norm = exponentials.sum(-1)
        losses = put(losses, jnp.where(weight > 0, jnp.log(norm) + best - chosen, 0))
        correct = put(correct, (chosen == best) & (weight > 0))
        is_target = jnp.arange(len(table)) == target[:, None]
        d_logits = exponentials * (weight / norm)[:, None] - is_target * weight[:, None]
        if wanted[0]:
            d_hidden = put(d_hidden, product("nv,vd->nd", d_logits, narrow, dtype))
        if wanted[1]:
            d_table += product("nv,nd->vd", d_logits, x, dtype)
        return losses, correct, d_hidden, d_table

    carry = (
        jnp.zeros(targets.shape),
        jnp.zeros(targets.shape, bool),
        jnp.zeros(hidden.shape) if wanted[0] else None,
        jnp.zeros(table.shape) if wanted[1] else None,
    )

    def add_chunks(first: Any, size: int, count: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        return jax.lax.fori_loop(0, count, lambda n, c: add_chunk(first + n * size, size, c), carry)

    needed, small = (weights != 0).sum(1).max(), max(1, chunk // 8)
    if chunk == targets.shape[1]:
        carry = add_chunk(0, chunk, carry)
    elif wanted[1]:  # Each chunk adds to the whole of the table's gradient, so none is small.
        carry = add_chunks(0, chunk, -(-needed // chunk), carry)
    else:
        whole = (needed + chunk // 4) // chunk
        carry = add_chunks(0, chunk, whole, carry)
        carry = add_chunks(whole * chunk, small, -((whole * chunk - needed) // small), carry)
    losses, correct, d_hidden, d_table = carry
    return Scores((losses * weights).sum(), losses, correct), (d_hidden, d_table)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scores(dtype: str, chunk: int, *arrays: Any) -> Scores:
    return _sweep(dtype, chunk, *arrays)[0]


def _forward(dtype: str, chunk: int, *arguments: Any) -> tuple[Scores, tuple[Any, Any]]:
    hidden, table, targets, weights = arguments
    wanted = hidden.perturbed, table.perturbed
    return _sweep(dtype, chunk, hidden.value, table.value, targets.value, weights.value, wanted)


def _backward(dtype: str, chunk: int, gradients: tuple[Any, Any], outer: Scores) -> tuple[Any, ...]:
    if not isinstance(outer.losses, jax.custom_derivatives.SymbolicZero):
        raise TypeError("Only `total` is differentiable: weigh tokens through `weights`.")
    return *jax.tree.map(lambda gradient: gradient * outer.total, gradients), None, None


_scores.defvjp(_forward, _backward, symbolic_zeros=True)
