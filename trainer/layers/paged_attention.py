"""Attention for decoding, over keys and values that lie in pages."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from ..core import hardware
from .page_store import Store
from .products import product

_CPU_ROWS_TOGETHER = 4
_CPU_ROWS_TOGETHER_IN_PLACE = 16
_LARGEST_PAGE_READ_IN_PLACE = 16


class Placement(struct.PyTreeNode):
    """For each row of a batch, which tokens of which sequence it holds."""

    starts: Any
    """[rows]: the position of the row's first token."""
    lengths: Any
    """[rows]: how many of its tokens are real."""
    page_table: Any
    """[rows, blocks, pages in a block]: the sequence's pages, in order."""


class PagedCache(struct.PyTreeNode):
    keys: Store
    values: Store
    placement: Placement

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        window: int | None,
        dtype: str,
        prefix: Any = None,
    ) -> tuple[jax.Array, Self]:
        """Stores the new keys and values first, so several rows may continue one sequence."""
        rows, length, heads, head_dim = query.shape
        kv_heads, num_pages, page_size, _ = self.keys.data.shape
        place, table = self.placement, self.placement.page_table
        positions = place.starts[:, None] + jnp.arange(length)
        pages = jnp.take_along_axis(table.reshape(rows, -1), positions // page_size, axis=1)
        pages = jnp.where(jnp.arange(length) < place.lengths[:, None], pages, num_pages)
        # Past its end a page holds what others left, and even a weight of zero spreads a NaN. Keys
        # can be masked, so they carry a value's NaN for it.
        finite = jnp.isfinite(value)
        key, value = jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)
        keys = self.keys.write(pages, positions % page_size, key.transpose(2, 0, 1, 3))
        values = self.values.write(pages, positions % page_size, value.transpose(2, 0, 1, 3))

        in_place = hardware.on_cpu() and length == 1 and page_size <= _LARGEST_PAGE_READ_IN_PLACE
        # On the CPU a few rows go together, so that short sequences do not wait for long ones.
        together = rows
        if hardware.on_cpu():
            most = _CPU_ROWS_TOGETHER_IN_PLACE if in_place else _CPU_ROWS_TOGETHER
            together = max(n for n in range(1, most + 1) if rows % n == 0)
        # The heads that share a key-value head count as further queries.
        group = heads // kv_heads
        query = (query * head_dim**-0.5).reshape(-1, together, length, kv_heads, group, head_dim)
        query = query.transpose(0, 3, 1, 2, 4, 5)
        queries = query.reshape(-1, kv_heads, together, 1, length * group, head_dim)
        per_row = (jnp.repeat(positions, group, axis=1), place.starts + place.lengths, table)
        per_row = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), per_row)
        attend = functools.partial(_attend, keys, values, window, dtype, prefix, in_place)
        mixed = jax.lax.map(lambda part: attend(*part), (queries, *per_row))
        mixed = mixed.reshape(query.shape).transpose(0, 2, 3, 1, 4, 5)
        return mixed.reshape(rows, length, heads, head_dim), self.replace(keys=keys, values=values)


def _attend(
    keys: Store,
    values: Store,
    window: int | None,
    dtype: str,
    prefix: Any,
    in_place: bool,
    query: jax.Array,
    positions: jax.Array,
    ends: jax.Array,
    table: jax.Array,
) -> jax.Array:
    """A running softmax over blocks of pages, only as far as the longest of these sequences.
    `query` is [heads, rows, 1, queries, head_dim].

    Matrix products need the pages copied out of the pool, which for one token a row costs more
    than the arithmetic. XLA on the CPU reads them `in_place` if nothing gathered is used twice.
    Each query then takes each page of a block for itself, in a lane with its own softmax.
    """
    heads, rows, _, queries, head_dim = query.shape
    block = table.shape[2] * keys.data.shape[2]
    lanes, sharing = (table.shape[2], 1) if in_place else (1, queries)
    shape = (heads, rows, lanes, queries)

    def flat(x: jax.Array) -> jax.Array:
        """XLA shares a loop among threads by its first axis, so that one is long."""
        return jnp.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, sharing, x.shape[-1])

    def add(carry: tuple[jax.Array, ...], key: Any, value: Any, visible: Any) -> Any:
        best, total, mixed = carry
        if in_place:
            scores = (flat(query) * key).sum(-1)[:, None]
        else:
            scores = product("bkd,bqd->bqk", key, flat(query), dtype)
        scores = jnp.where(flat(visible), scores, -1e30)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        if in_place:
            added = (weights.mT * value).sum(1, keepdims=True)
        else:
            added = product("bqk,bkd->bqd", weights, value, dtype)
        return new_best, total * fade + weights.sum(-1, keepdims=True), mixed * fade + added

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key_positions = index * block + jnp.arange(block).reshape(lanes, 1, -1)
        distance = positions[:, None, :, None] - key_positions
        pages = jnp.repeat(table[:, index], queries // sharing, axis=1)
        key, value = (x.read(pages).reshape(-1, block // lanes, head_dim) for x in (keys, values))
        return add(carry, key, value, (distance >= 0) & (distance < (window or 2**30)))

    first: Any = 0
    if window:
        earliest = jnp.where(ends > 0, positions[:, 0], ends.max()).min()
        first = jnp.maximum(earliest - window + 1, 0) // block
    column = flat(jnp.zeros(1))
    carry = (column - 1e30, column, flat(jnp.zeros(head_dim)))
    if prefix:  # It is the same for every sequence, so it takes no pages.
        key, value = (jnp.repeat(x.swapaxes(0, 1), len(column) // heads, axis=0) for x in prefix)
        carry = add(carry, key, value, jnp.arange(lanes)[:, None, None] == 0)
    carry = jax.lax.fori_loop(first, -(-ends.max() // block), add_block, carry)
    best, total, mixed = (x.reshape(*shape, -1) for x in carry)
    share = jnp.exp(best - best.max(2, keepdims=True))
    # XLA's own sum over the lanes would not use vector instructions.
    return sum(jnp.unstack(mixed * share, axis=2)) / jnp.maximum((total * share).sum(2), 1e-30)
