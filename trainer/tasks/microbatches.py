"""Splits a batch into microbatches, and runs a function on each in turn."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..backends.base import Backend
from ..core.protocols import Batch, Tree


def accumulate(
    run: Callable[[Batch, Tree], tuple[Tree, Tree, Tree]],
    batch: Batch,
    state: Tree,
    backend: Backend,
    count: int,
    stops_early: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """Calls `run(microbatch, state) -> (sums, per_row, state)` on `count` microbatches. Returns
    the sums added up, the per-row outputs concatenated, and the last state.

    With `stops_early` it skips the trailing microbatches that are all padding, and returns no
    per-row outputs.
    """
    if count == 1:
        return run(batch, state)
    shards, run = backend.shards_in_step, jax.jit(run)

    # Each microbatch takes some of every shard's rows, so no row moves between devices.
    def split(x: jax.Array) -> jax.Array:
        rest = x.shape[1:]
        return x.reshape(shards, count, -1, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

    def join(x: jax.Array) -> jax.Array:
        rest = x.shape[2:]
        return x.reshape(count, shards, -1, *rest).swapaxes(0, 1).reshape(-1, *rest)

    def add(carry: Tree, part: Batch) -> tuple[Tree, Tree]:
        summed, per_row, state = run(part, carry[1])
        return (jax.tree.map(jnp.add, carry[0], summed), state), per_row

    parts = jax.tree.map(split, batch)
    zeros = zeros_for(run)(jax.tree.map(lambda x: x[0], parts), state)[0]
    if stops_early:
        needed = jnp.where((parts["row_ids"] >= 0).any(1), jnp.arange(count) + 1, 0).max()

        def add_next(index: jax.Array, carry: Tree) -> Tree:
            return add(carry, jax.tree.map(lambda x: x[index], parts))[0]

        sums, state = jax.lax.fori_loop(0, needed, add_next, (zeros, state))
        return sums, None, state
    (sums, state), per_row = jax.lax.scan(add, (zeros, state), parts)
    return sums, jax.tree.map(join, per_row), state


def zeros_for(function: Callable[..., Tree]) -> Callable[..., Tree]:
    def zeros(*inputs: Tree) -> Tree:
        shapes = jax.eval_shape(function, *inputs)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    return zeros
