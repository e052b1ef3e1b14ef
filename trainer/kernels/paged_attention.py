"""Attention for decoding, over keys and values that lie in pages."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec

from ..core import axes
from ..core.arithmetic import cdiv
from . import target, tuning
from .cpu import attention as cpu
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
    window_tables: dict[int, Any] = struct.field(default_factory=dict)
    """The tables of layers with these windows, whose pools are apart."""
    totals: Any = None
    """[rows]: the lengths of the sequences, if the rows may end before those do."""
    source: Any = None
    """For an encoder-decoder, the `Placement` of the last token of each row's source."""

    def within(self, window: int | None) -> Self:
        """For a layer with that window. The pages before it may be any sequence's."""
        return self.replace(page_table=self.window_tables.get(window or 0, self.page_table))

    def sequence_lengths(self) -> jax.Array:
        return jnp.maximum(self.starts + self.lengths, 0 if self.totals is None else self.totals)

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
    """`query` is [rows, time, heads, size]. The stores already hold these tokens. One store may
    serve as both."""
    # On a TPU, a prefill's many queries share each copy of a page, and loops never leave the chip.
    forms = {"cpu": cpu, "gpu": gpu} | ({"tpu": tpu} if query.shape[1] == 1 else {})
    form = target.fused_form("paged attention", forms, query, keys, values, mask, dtype)
    if not form:
        return reference(query, keys, values, placement, mask, scale, dtype)
    pools = axes.spec_of(keys.data.shape, "heads")
    heads, whole = PartitionSpec(None, None, *tuple(pools)[:1]), PartitionSpec()

    def kernel(of_heads: dict[str, Any], *arrays: Any) -> jax.Array:
        return form.paged_attention(*arrays, mask._replace(**of_heads), scale, dtype)

    inputs = PartitionSpec(*tuple(pools)[:1]), heads, pools, pools, whole, whole, whole
    return axes.per_device(kernel, inputs, heads)(
        {"sinks": mask.sinks, "bias": mask.bias},
        tuning.for_transfer(query, dtype),
        keys,
        values,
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
    """A running softmax over blocks of pages, only as far as the longest sequence."""
    rows, length, heads, _ = query.shape
    kv_heads, table, window = len(keys.data), placement.page_table, mask.window
    block, ends = table.shape[2] * placement.page_size, placement.starts + placement.lengths
    # The heads that share a key-value head count as further queries.
    query = (query * scale).reshape(rows, length, kv_heads, -1, query.shape[3])
    query, positions = query.transpose(2, 0, 1, 3, 4), placement.positions(length)

    def add(carry: tuple[jax.Array, ...], key: Any, value: Any, visible: Any, bias: Any) -> Any:
        best, total, mixed = carry
        scores = mask.capped(matmul("hrtgd,hrkd->hrtgk", query, key, dtype))
        scores = jnp.where(visible, scores + bias, -1e30)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        probs, fade = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        added = matmul("hrtgk,hrkd->hrtgd", probs, value, dtype)
        return new_best, total * fade + probs.sum(-1, keepdims=True), mixed * fade + added

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        distance, bias = positions[..., None] - index * block - jnp.arange(block), jnp.zeros(())
        if mask.bias is not None:
            bias = jnp.moveaxis(mask.bias_at(distance).reshape(kv_heads, -1, *distance.shape), 1, 3)
        key, value = (
            x.read(table[:, index]).reshape(kv_heads, rows, block, -1) for x in (keys, values)
        )
        if values is keys:  # Then a NaN that another sequence left is among the values too.
            is_own = (index * block + jnp.arange(block) < ends[:, None]) & (
                distance[:, 0] < (window or 2**30)
            )
            value = jnp.where(is_own[..., None], key, 0)
        visible = (distance >= 0) & (distance < (window or 2**30))
        return add(carry, key, value, visible[:, :, None], bias)

    first: Any = 0
    if window:
        earliest = jnp.where(ends > 0, positions[:, 0], ends.max()).min()
        first = jnp.maximum(earliest - window + 1, 0) // block
    column = jnp.zeros((*query.shape[:-1], 1))
    carry = (column - 1e30, column, jnp.zeros((*query.shape[:-1], values.size)))
    if mask.sinks is not None:
        carry = (column + mask.sinks.reshape(kv_heads, 1, 1, -1, 1), column + 1, carry[2])
    if mask.prefix:  # It is the same for every sequence, so it takes no pages.
        key, value = (jnp.repeat(x.swapaxes(0, 1)[:, None], rows, axis=1) for x in mask.prefix)
        carry = add(carry, key, value, True, 0)
    _, total, mixed = jax.lax.fori_loop(first, cdiv(ends.max(), block), add_block, carry)
    return (
        (mixed / jnp.maximum(total, 1e-30))
        .transpose(1, 2, 0, 3, 4)
        .reshape(rows, length, heads, -1)
    )
