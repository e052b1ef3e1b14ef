"""Runs a stack of layers as a pipeline: each stage has some of them, and passes its rows on."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.protocols import Tree


def pipelined(
    run: Callable[[Tree, Tree, Tree], Tree],
    layers: Tree,
    flow: Tree,
    context: Tree,
    most: int | None,
) -> Tree:
    """`run(some of layers, flow, context)` returns the next `flow`. Every array of `flow` and
    `context` has a row for each example; the rows go through in at `most` so many microbatches."""
    sizes, rows = axes.open_axes(), len(jax.tree.leaves(flow)[0])
    stages = sizes["stage"]
    own_rows = max(1, rows // math.prod(sizes.get(axis, 1) for axis in axes.BATCH_AXES))
    count = max(n for n in range(1, (most or 4 * stages) + 1) if own_rows % n == rows % n == 0)

    def split(x: jax.Array) -> jax.Array:
        """Each microbatch takes some of every device's rows."""
        return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)

    def pick(tree: Tree, index: jax.Array | int) -> Tree:
        return jax.tree.map(lambda x: x[jnp.clip(index, 0, count - 1)], tree)

    def on_a_stage(number: jax.Array, layers: Tree, flows: Tree, contexts: Tree) -> Tree:
        stage, ring = number[0], [(n, (n + 1) % stages) for n in range(stages)]

        def tick(received: Tree, time: jax.Array) -> tuple[Tree, Tree]:
            flow = jax.tree.map(
                lambda new, old: jnp.where(stage, old, new), pick(flows, time), received
            )
            flow = run(layers, flow, pick(contexts, time - stage))
            return jax.lax.ppermute(flow, "stage", ring), flow

        _, made = jax.lax.scan(tick, pick(flows, 0), jnp.arange(count + stages - 1))
        return jax.tree.map(
            lambda x: jnp.where(stage == stages - 1, x[None, stages - 1 :], 0), made
        )

    by_stage, whole = PartitionSpec("stage"), PartitionSpec()
    made = axes.per_shard(on_a_stage, (by_stage, by_stage, whole, whole), by_stage)(
        jnp.arange(stages), layers, *jax.tree.map(split, (flow, context))
    )
    last = jax.tree.map(lambda x: jax.lax.reduce_sum(x, [0]), made)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, *x.shape[2:]), last)
