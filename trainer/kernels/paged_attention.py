"""Attention for decoding, over keys and values that lie in pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.arithmetic import cdiv
from . import target
from .cpu import paged_attention as cpu
from .gpu import paged_attention as gpu
from .masks import AttentionMask
from .matmul import matmul
from .page_store import Store
from .tpu import paged_attention as tpu


class Placement(struct.PyTreeNode):
    """For each row of a batch, which tokens of which sequence it holds."""

    starts: Any
    """[rows]: the position of the row's first token."""
    lengths: Any
    """[rows]: how many of its tokens are real."""
    page_table: Any
    """[rows, blocks, pages in a block]: the sequence's pages, in order."""
    page_size: int = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can have."""
        return self.page_table.shape[1] * self.page_table.shape[2] * self.page_size

    def positions(self, length: int) -> jax.Array:
        return self.starts[:, None] + jnp.arange(length)

    def write(self, store: Store, x: jax.Array) -> Store:
        """Stores `x`, [rows, time, heads, size]. Several rows may continue one sequence."""
        rows, length = x.shape[:2]
        page, offset = jnp.divmod(self.positions(length), self.page_size)
        pages = jnp.take_along_axis(self.page_table.reshape(rows, -1), page, axis=1)
        pages = jnp.where(jnp.arange(length) < self.lengths[:, None], pages, store.num_pages)
        return store.write(pages, offset, x.transpose(2, 0, 1, 3))


def without_nan_values(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Past its end a page holds what others left, and even a weight of zero spreads a NaN. Keys
    can be masked, so they carry a value's NaN for it."""
    finite = jnp.isfinite(value)
    keeps_key = finite if key.shape == value.shape else finite.all(-1, keepdims=True)
    return jnp.where(keeps_key, key, jnp.nan), jnp.where(finite, value, 0)


def paged_attention(
    query: jax.Array,
    keys: Store,
    values: Store,
    placement: Placement,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    """`query` is [rows, time, heads, size]. The stores already hold these tokens."""
    # On a TPU, a prefill's many queries share each copy of a page, and loops never leave the chip.
    forms = {"gpu": gpu} | ({"tpu": tpu} if query.shape[1] == 1 else {})
    form = target.fused_form("paged attention", forms, query, keys, values, mask, dtype)
    if not form:
        return reference(query, keys, values, placement, mask, scale, dtype)
    pools = axes.spec_of(keys.data.shape, "heads")
    heads, whole = PartitionSpec(None, None, *tuple(pools)[:1]), PartitionSpec()
    kernel = functools.partial(form.paged_attention, window=mask.window, scale=scale)
    return axes.per_device(kernel, (heads, pools, pools, whole, whole, whole), heads)(
        query.astype(dtype),
        keys.data,
        values.data,
        placement.positions(query.shape[1]),
        placement.starts + placement.lengths,
        placement.page_table.reshape(len(query), -1),
    )


def reference(
    query: jax.Array,
    keys: Store,
    values: Store,
    placement: Placement,
    mask: AttentionMask,
    scale: float,
    dtype: str,
) -> jax.Array:
    rows, length, heads, head_dim = query.shape
    kv_heads, is_cpu = len(keys.data), target.current().is_cpu
    in_place = is_cpu and cpu.reads_in_place(length, placement.page_size)
    together = cpu.rows_together(rows, in_place) if is_cpu else rows
    # The heads that share a key-value head count as further queries.
    group = heads // kv_heads
    query = (query * scale).reshape(-1, together, length, kv_heads, group, head_dim)
    query = query.transpose(0, 3, 1, 2, 4, 5)
    queries = query.reshape(-1, kv_heads, together, 1, length * group, head_dim)
    positions = jnp.repeat(placement.positions(length), group, axis=1)
    per_row = positions, placement.starts + placement.lengths, placement.page_table
    per_row = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), per_row)
    attend = functools.partial(_attend, keys, values, mask, dtype, in_place)
    mixed = jax.lax.map(lambda part: attend(*part), (queries, *per_row))
    mixed = mixed.reshape(*query.shape[:-1], -1).transpose(0, 2, 3, 1, 4, 5)
    return mixed.reshape(rows, length, heads, -1)


def _attend(
    keys: Store,
    values: Store,
    mask: AttentionMask,
    dtype: str,
    in_place: bool,
    query: jax.Array,
    positions: jax.Array,
    ends: jax.Array,
    table: jax.Array,
) -> jax.Array:
    """A running softmax over blocks of pages, only as far as the longest of these sequences.
    `query` is [heads, rows, 1, queries, head_dim].

    When pages are read `in_place`, each page of a block has a lane with a softmax of its own.
    """
    heads, rows, _, queries, _ = query.shape
    window, prefix = mask.window, mask.prefix
    block = table.shape[2] * keys.data.shape[2]
    lanes, sharing = (table.shape[2], 1) if in_place else (1, queries)
    shape = (heads, rows, lanes, queries)

    def flat(x: jax.Array) -> jax.Array:
        """XLA shares a loop among threads by its first axis, so that one is long."""
        return jnp.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, sharing, x.shape[-1])

    def add(carry: tuple[jax.Array, ...], key: Any, value: Any, visible: Any, bias: Any) -> Any:
        best, total, mixed = carry
        if in_place:
            scores = cpu.scores(flat(query), key)
        else:
            scores = matmul("bkd,bqd->bqk", key, flat(query), dtype)
        scores = jnp.where(flat(visible), scores if bias is None else scores + flat(bias), -1e30)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        probs, fade = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        if in_place:
            added = cpu.weighted_sum(probs, value)
        else:
            added = matmul("bqk,bkd->bqd", probs, value, dtype)
        return new_best, total * fade + probs.sum(-1, keepdims=True), mixed * fade + added

    def bias_at(distance: jax.Array) -> jax.Array:
        """Query number q is of head q % group in its group."""
        every = mask.bias_at(distance).reshape(heads, -1, *distance.shape)
        own = jnp.arange(queries)[:, None] % every.shape[1]
        return jnp.take_along_axis(every, own[None, None, None, None], axis=1)[:, 0]

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key_positions = index * block + jnp.arange(block).reshape(lanes, 1, -1)
        distance = positions[:, None, :, None] - key_positions
        pages = jnp.repeat(table[:, index], queries // sharing, axis=1)
        key, value = (x.read(pages).reshape(-1, block // lanes, x.size) for x in (keys, values))
        visible = (distance >= 0) & (distance < (window or 2**30))
        return add(carry, key, value, visible, None if mask.bias is None else bias_at(distance))

    first: Any = 0
    if window:
        earliest = jnp.where(ends > 0, positions[:, 0], ends.max()).min()
        first = jnp.maximum(earliest - window + 1, 0) // block
    column = flat(jnp.zeros(1))
    carry = (column - 1e30, column, flat(jnp.zeros(values.size)))
    if prefix:  # It is the same for every sequence, so it takes no pages.
        key, value = (jnp.repeat(x.swapaxes(0, 1), len(column) // heads, axis=0) for x in prefix)
        carry = add(carry, key, value, jnp.arange(lanes)[:, None, None] == 0, None)
    carry = jax.lax.fori_loop(first, cdiv(ends.max(), block), add_block, carry)
    best, total, mixed = (x.reshape(*shape, -1) for x in carry)
    share = jnp.exp(best - best.max(2, keepdims=True))
    # XLA's own sum over the lanes would not use vector instructions.
    return sum(jnp.unstack(mixed * share, axis=2)) / jnp.maximum((total * share).sum(2), 1e-30)
