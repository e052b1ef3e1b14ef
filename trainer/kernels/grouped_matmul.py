"""Sends each token to the experts that it chose. None is dropped, and no other is computed.

The (token, expert) pairs are sorted by expert and cut into tiles, and a loop runs for as many
tiles as there are. XLA's own ragged product would, off the TPU, run every expert on every token.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.arithmetic import cdiv
from ..core.protocols import Tree
from . import target

Expert = Callable[[Tree, jax.Array, jax.Array], jax.Array]
"""From one expert's weights, tokens [n, width] and gates [n, 1] to its share of their output."""


def mix_experts(
    expert: Expert, weights: Tree, names: Tree, x: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """`weights` maps to stacks [experts, out, in], whose logical axes are in `names`. `x` is
    [batch, time, width]; `choices` and `gates` are [batch, time, experts for each token]."""
    count = len(jax.tree.leaves(weights)[0])
    specs = {
        name: jax.tree.map(lambda w, name=name: axes.spec_of(w.shape, *names[name]), stack)
        for name, stack in weights.items()
    }
    # Devices that share out the weights see the same tokens, and their outputs add up.
    sharing = tuple(dict.fromkeys(jax.tree.leaves([tuple(s) for s in jax.tree.leaves(specs)])))
    rows = axes.spec_of(x.shape, "batch", "length")
    tokens = PartitionSpec(
        *(tuple(a for a in jax.tree.leaves(part) if a not in sharing) for part in rows)
    )

    def on_own_share(weights: Tree, ids: jax.Array, *arrays: jax.Array) -> jax.Array:
        x, choices, gates = (array.reshape(-1, array.shape[-1]) for array in arrays)
        own = jnp.where((choices >= ids[0]) & (choices <= ids[-1]), choices - ids[0], len(ids))
        tile = _tile_size(choices.size / count)
        return _mix(expert, tile, weights, x, own, gates).reshape(1, *arrays[0].shape)

    inputs = specs, axes.spec_of([count], "experts"), tokens, tokens, tokens
    shares = axes.per_shard(on_own_share, inputs, PartitionSpec(sharing, *tokens))
    return shares(weights, jnp.arange(count), x, choices, gates).sum(0)


def _tile_size(mean_load: float) -> int:
    """An expert's last tile is half empty on average, but each tile reads all its weights."""
    sizes = [2**n for n in range(8 if target.current().is_cpu else 12)]
    return next(
        (size for size in sizes if size >= min(4 * mean_load, max(16, mean_load / 4))), sizes[-1]
    )


def _over_tiles(step: Callable[..., Tree], carry: Tree, tile: int, *arguments: Any) -> Tree:
    """Calls `step(carry, expert's number, pairs, rows, expert's arguments)` for each tile. Pairs
    and rows past the end fill up an expert's last tile."""
    weights, x, choices, gates = arguments
    order = jnp.argsort(choices.ravel())
    loads = jnp.zeros(len(jax.tree.leaves(weights)[0]), int).at[choices].add(1, mode="drop")
    tiles = cdiv(loads, tile)
    ends, tile_ends = jnp.cumsum(loads), jnp.cumsum(tiles)

    def run(number: jax.Array, carry: Tree) -> Tree:
        own = (tile_ends <= number).sum()
        places = (ends - loads)[own] + (number - (tile_ends - tiles)[own]) * tile + jnp.arange(tile)
        pairs = jnp.where(places < ends[own], order[places], choices.size)
        rows = pairs // choices.shape[1]
        gate = jnp.where(pairs < gates.size, gates.ravel()[pairs], 0)
        given = jax.tree.map(lambda stack: stack[own], weights), x[rows], gate[:, None]
        return step(carry, own, pairs, rows, given)

    return jax.lax.fori_loop(0, tile_ends[-1], run, carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(expert: Expert, tile: int, *arguments: Any) -> jax.Array:
    def add(y: jax.Array, own: Any, pairs: Any, rows: jax.Array, given: Any) -> jax.Array:
        return y.at[rows].add(expert(*given), mode="drop")

    return _over_tiles(add, jnp.zeros(arguments[1].shape), tile, *arguments)


def _backward(expert: Expert, tile: int, arguments: Any, outer: jax.Array) -> tuple[Any, ...]:
    """Computes each tile again, so that nothing is kept but the inputs."""
    weights, x, _, gates = arguments

    def add(sums: Tree, own: jax.Array, pairs: jax.Array, rows: jax.Array, given: Any) -> Tree:
        d_weights, d_x, d_gates = jax.vjp(expert, *given)[1](outer[rows])
        return (
            jax.tree.map(lambda whole, part: _add_at(whole, own, part), sums[0], d_weights),
            sums[1].at[rows].add(d_x, mode="drop"),
            sums[2].at[pairs].set(d_gates[:, 0], mode="drop"),
        )

    zeros = jax.tree.map(jnp.zeros_like, (weights, x, gates.ravel()))
    d_weights, d_x, d_gates = _over_tiles(add, zeros, tile, *arguments)
    return d_weights, d_x, None, d_gates.reshape(gates.shape)


def _add_at(stack: jax.Array, index: jax.Array, part: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, stack[index] + part, index, 0)


_mix.defvjp(lambda expert, tile, *arguments: (_mix(expert, tile, *arguments), arguments), _backward)
