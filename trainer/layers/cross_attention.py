"""Attention from a decoder to its encoder's output."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..kernels.attention import attention
from ..kernels.masks import AttentionMask
from ..kernels.paged_attention import paged_attention, without_nan_values
from .attention import Attention
from .block import Block, add_to_stream, checked, normed
from .cache import CACHE, extend_cache
from .context import Context, Encoded
from .linear import shared_input


class CrossAttention(Attention):
    """Its keys and values come from `context.source`.

    In decoding they lie in the stores of `host`, a self-attention with heads of the same shape, but
    in pages of their own. One pool then serves any mix of long sources and long outputs.
    """

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: jax.Array, context: Context, host: nn.Module, is_source: bool = False
    ) -> jax.Array:
        """If `x` `is_source`, its keys and values are cached, each token as a row of its own."""
        if is_source:
            pair = without_nan_values(*self._keys_and_values(x))
            for name, y in zip(("keys", "values"), pair, strict=True):
                extend_cache(host, name, y.reshape(-1, 1, *y.shape[2:]), context)
            return x
        query = self._heads("query", x, self.num_heads)
        settings = self.scale or self.head_dim**-0.5, context.options.dtype
        if self.is_initializing():
            context = context.replace(source=Encoded(x, None), placement=None)
        if context.placement:
            return self._output(_over_pages(query, host, context, *settings), x.shape[-1])
        assert context.source
        with context.replace(skips_padding=False).active():  # The source has other padding.
            key, value = self._keys_and_values(context.source.states)
        ids = context.source.segment_ids
        mask = AttentionMask(context.segment_ids, causal=False, key_segment_ids=ids)
        return self._output(attention(query, key, value, mask, *settings), x.shape[-1])

    def _keys_and_values(self, states: jax.Array) -> list[jax.Array]:
        states = shared_input(states)
        return [self._heads(name, states, self.num_kv_heads) for name in ("key", "value")]


def _over_pages(
    query: jax.Array, host: nn.Module, context: Context, scale: float, dtype: str
) -> jax.Array:
    """A query that stands at the source's last token sees all of it, so any causal kernel does."""
    assert context.placement
    places = jax.tree.map(lambda x: jnp.repeat(x, query.shape[1], axis=0), context.placement.source)
    stores = host.variables[CACHE]
    rows = query.reshape(-1, 1, *query.shape[2:])
    y = paged_attention(
        rows, stores["keys"], stores["values"], places, AttentionMask(), scale, dtype
    )
    return y.reshape(query.shape)


class CrossBlock(Block):
    """A decoder's block, with cross-attention between its self-attention and its MLP."""

    cross_attention: nn.Module | None = None
    cross_attention_norm: nn.Module | None = None

    def cache_source(self, states: jax.Array, context: Context) -> None:
        with context.active():
            if self.cross_attention:
                self.cross_attention(states, context, self.attention, is_source=True)

    @nn.nowrap
    def _attend(self, x: jax.Array, context: Context) -> jax.Array:
        x = super()._attend(x, context)
        if not self.cross_attention:
            return x
        y = normed(self.cross_attention_norm, x)
        y = checked(self.cross_attention, y, context, self.attention)
        return add_to_stream(x, y, context, 2)
