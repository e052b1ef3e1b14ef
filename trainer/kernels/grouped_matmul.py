"""Sends each token to the experts that it chose. None is dropped, and no other is computed.

The (token, expert) pairs are sorted by expert and cut into tiles. The reference loops over as many
tiles as there are; a fused form takes them all in one kernel for each product. XLA's own ragged
product would, off the TPU, run every expert on every token.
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
from . import target, tuning
from .cpu import grouped_matmul as cpu
from .gpu import grouped_matmul as gpu
from .matmul import linear
from .quantized import ScaledMatrix, dequantized, is_quantized
from .tpu import grouped_matmul as tpu

Projection = Callable[[str, jax.Array], jax.Array]
"""Maps each row through its own expert's matrix of that name, and adds its bias if it has one."""
Expert = Callable[[Projection, jax.Array, jax.Array], jax.Array]
"""From tokens [n, width] and gates [n, 1] to their experts' shares of the output."""


def mix_experts(
    expert: Expert,
    weights: Tree,
    names: Tree,
    x: jax.Array,
    choices: jax.Array,
    gates: jax.Array,
    dtype: str,
) -> jax.Array:
    """`weights` maps to stacks [experts, out, in], whose logical axes are in `names`. A stack whose
    input no mesh axis splits may have a `{name}_bias`, [experts, out]. `x` is [batch, time, width];
    `choices` and `gates` are [batch, time, experts for each token]."""
    count, narrow = _count(weights), tuning.transfer_dtype(dtype)
    splits = {name: axes.spec_of(w.shape, *names[name]) for name, w in weights.items()}
    stacks = {name: w for name, w in weights.items() if len(w.shape) == 3}
    sizes = [w.shape[n] // axes.shards_of(splits[k], n) for k, w in stacks.items() for n in (1, 2)]
    form = target.fused_form("experts", {"cpu": cpu, "gpu": gpu, "tpu": tpu}, sizes, dtype)

    def usable(name: str, stack: Any) -> Any:
        if name not in stacks or (isinstance(stack, ScaledMatrix) and not form):
            return stack
        stored = (axis or "embed" for axis in names[name])
        return tuning.weight_for_transfer(dequantized(stack), dtype, *stored)

    weights = {name: usable(name, stack) for name, stack in weights.items()}
    specs = {
        name: jax.tree.map(lambda w, name=name: axes.spec_of(w.shape, *names[name]), stack)
        for name, stack in weights.items()
    }
    # Devices that share out the weights see the same tokens, and their outputs add up.
    sharing = tuple(dict.fromkeys(jax.tree.leaves([tuple(s) for s in splits.values()])))
    rows = axes.spec_of(x.shape, "batch", "length")
    tokens = PartitionSpec(
        *(tuple(a for a in jax.tree.leaves(part) if a not in sharing) for part in rows)
    )

    def with_one_expert(own: Tree, *inputs: jax.Array) -> jax.Array:
        def through(name: str, rows: jax.Array) -> jax.Array:
            return linear(rows, own[name], dtype) + own.get(f"{name}_bias", 0)

        return expert(through, *inputs)

    def on_own_share(weights: Tree, ids: jax.Array, *arrays: jax.Array) -> jax.Array:
        x, choices, gates = (array.reshape(-1, array.shape[-1]) for array in arrays)
        own = jnp.where((choices >= ids[0]) & (choices <= ids[-1]), choices - ids[0], len(ids))
        if form:
            y = _mix_at_once(
                form, expert, dtype, form.tile_size(own.size / count), weights, x, own, gates
            )
        else:
            tile = _tile_size(own.size / count)
            y = _mix(with_one_expert, tile, weights, x.astype(jnp.float32), own, gates)
        return y.astype(narrow).reshape(1, *arrays[0].shape)

    inputs = specs, axes.spec_of([count], "experts"), tokens, tokens, tokens
    split = axes.per_device if form else axes.per_shard
    shares = split(on_own_share, inputs, PartitionSpec(sharing, *tokens))
    return jax.lax.reduce_sum(
        shares(weights, jnp.arange(count), x.astype(narrow), choices, gates), [0]
    )


def _count(weights: Tree) -> int:
    return next(iter(weights.values())).shape[0]


def _mix_at_once(
    form: Any,
    expert: Expert,
    dtype: str,
    tile: int,
    weights: Tree,
    x: Any,
    choices: Any,
    gates: Any,
) -> jax.Array:
    """Each pair gets a slot in a buffer with room for all of them, wherever they go."""
    count, pairs = _count(weights), choices.ravel()
    slots = (cdiv(pairs.size, tile) + count) * tile
    loads = (pairs[:, None] == jnp.arange(count)).sum(0, dtype=jnp.int32)
    tiles = cdiv(loads, tile)
    gaps = tiles * tile - loads
    # A pair's slot is its rank, plus the room left over in the tiles of earlier experts.
    ranks = jnp.zeros_like(pairs).at[jnp.argsort(pairs)].set(jnp.arange(pairs.size))
    slot_of_pair = jnp.where(pairs < count, ranks + (jnp.cumsum(gaps) - gaps)[pairs], slots)
    pair_of_slot = jnp.full(slots, pairs.size).at[slot_of_pair].set(jnp.arange(pairs.size))[:, None]
    by_token = pair_of_slot // choices.shape[1], slot_of_pair.reshape(choices.shape)

    def through(name: str, rows: jax.Array) -> jax.Array:
        y = form.grouped_matmul(tuning.for_transfer(rows, dtype), weights[name], tiles, tile, dtype)
        if (bias := weights.get(f"{name}_bias")) is None:
            return y
        # An unused slot has no expert, so its gradient, which may be anything, is dropped.
        owners = pairs.at[pair_of_slot[:, 0]].get(mode="fill", fill_value=count)
        return y + bias.at[owners].get(mode="fill", fill_value=0).astype(y.dtype)

    gates = _gather(gates.reshape(-1, 1), pair_of_slot, slot_of_pair[:, None])
    return _gather(expert(through, _gather(x, *by_token), gates), *by_token[::-1])


@jax.custom_vjp
def _gather(x: jax.Array, sources: jax.Array, inverse: jax.Array) -> jax.Array:
    """Each row is the sum of its `sources`; one past the end is zero. With the `inverse` map, the
    gradient is a gather too, which is faster than a scatter and never reads an unused slot."""
    return x.at[sources].get(mode="fill", fill_value=0).sum(1)


_gather.defvjp(
    lambda x, sources, inverse: (_gather(x, sources, inverse), (inverse, sources)),
    lambda maps, gradient: (_gather(gradient, *maps), None, None),
)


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
    loads = jnp.zeros(_count(weights), int).at[choices].add(1, mode="drop")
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
def _mix(expert: Any, tile: int, *arguments: Any) -> jax.Array:
    def add(y: jax.Array, own: Any, pairs: Any, rows: jax.Array, given: Any) -> jax.Array:
        return y.at[rows].add(expert(*given), mode="drop")

    return _over_tiles(add, jnp.zeros(arguments[1].shape), tile, *arguments)


def _backward(expert: Any, tile: int, arguments: Any, outer: jax.Array) -> tuple[Any, ...]:
    """Computes each tile again, so that nothing is kept but the inputs."""
    weights, x, _, gates = arguments
    floats = {name: stack for name, stack in weights.items() if not is_quantized(stack)}

    def add(sums: Tree, own: jax.Array, pairs: jax.Array, rows: jax.Array, given: Any) -> Tree:
        d_weights, d_x, d_gates = jax.vjp(expert, *given)[1](outer[rows])
        d_floats = {name: d_weights[name] for name in floats}
        return (
            jax.tree.map(lambda whole, part: _add_at(whole, own, part), sums[0], d_floats),
            sums[1].at[rows].add(d_x, mode="drop"),
            sums[2].at[pairs].set(d_gates[:, 0], mode="drop"),
        )

    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape), (floats, x, gates.ravel()))
    sums, d_x, d_gates = _over_tiles(add, zeros, tile, *arguments)
    d_weights = dict.fromkeys(weights) | {n: sums[n].astype(floats[n].dtype) for n in floats}
    return d_weights, d_x, None, d_gates.reshape(gates.shape)


def _add_at(stack: jax.Array, index: jax.Array, part: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, stack[index] + part, index, 0)


_mix.defvjp(lambda expert, tile, *arguments: (_mix(expert, tile, *arguments), arguments), _backward)
