"""Multi-head latent attention, whose cache holds one small vector for all of a token's heads."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.axes import constrain
from ..core.errors import UserError
from ..kernels.matmul import matmul
from ..kernels.rotary import rotate
from .attention import Attention
from .cache import attend
from .context import Context, current_context
from .linear import Linear, adapter_of, shared_input, weight


class LatentAttention(Attention):
    """Each head's key and value are projections of a token's latent vector. A key ends with
    `rope.rotary_dim` channels that turn, and that all heads share.

    Decoding attends over the latent vectors themselves: the keys' projection is folded into the
    queries, and the values' is applied to the result. `query_norm` and `key_norm` are those of the
    two latent vectors.
    """

    key_value_rank: int = 512
    query_rank: int | None = None
    """With it, queries come from a latent vector too."""
    value_dim: int = 128
    interleaved: bool = False
    """Whether the channels that turn together are neighbours."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        if not (self.rope and self.rope.rotary_dim):
            raise UserError("LatentAttention needs a rope with a rotary_dim.")
        if context.options.prefix_length:
            raise UserError("prefix_length is not implemented for latent attention. Use lora_rank.")
        x, heads, rank = shared_input(x), self.num_heads, self.key_value_rank
        nope_dim = self.head_dim - self.rope.rotary_dim
        rotation = context.rotation(self.rope, self.head_dim)

        def rotated(y: jax.Array) -> jax.Array:
            if self.interleaved:  # Queries and keys are reordered alike, which changes no score.
                y = jnp.concatenate([y[..., 0::2], y[..., 1::2]], axis=-1)
            return rotate(y, rotation)

        query, rotary_query = jnp.split(self._queries(x), [nope_dim], axis=-1)
        both = self._down(x, rank + self.rope.rotary_dim, "key_value_down")
        latent = self.key_norm(both[..., :rank]) if self.key_norm else both[..., :rank]
        rotary_query, rotary_key = rotated(rotary_query), rotated(both[:, :, None, rank:])
        mask, scale = self._mask(x, context), self.scale or self.head_dim**-0.5
        if context.placement:
            up = _ByHead(heads, nope_dim + self.value_dim, name="key_value_up")(rank)
            query = jnp.concatenate([up.rows(slice(nope_dim)).fold(query), rotary_query], axis=-1)
            key = jnp.concatenate([latent[:, :, None], rotary_key], axis=-1)
            y = attend(self, query, key, None, context, mask, scale)[..., :rank]
            return self._output(up.rows(slice(nope_dim, None)).apply(y), x.shape[-1])

        # It stays in the model's dtype under any precision, as it does when it is folded.
        size, dtype = heads * (nope_dim + self.value_dim), context.options.dtype
        both = Linear(size, (None, "heads"), dtype=dtype, name="key_value_up")(latent)
        key, value = jnp.split(self._split_heads(both), [nope_dim], axis=-1)
        query = jnp.concatenate([query, rotary_query], axis=-1)
        key = jnp.concatenate([key, jnp.repeat(rotary_key, heads, axis=2)], axis=-1)
        return self._output(attend(self, query, key, value, context, mask, scale), x.shape[-1])

    def _queries(self, x: jax.Array) -> jax.Array:
        size = self.num_heads * self.head_dim
        if not self.query_rank:
            return self._split_heads(Linear(size, ("embed", "heads"), name="query")(x))
        latent = self._down(x, self.query_rank, "query_down")
        latent = self.query_norm(latent) if self.query_norm else latent
        return self._split_heads(Linear(size, (None, "heads"), name="query_up")(latent))

    def _down(self, x: jax.Array, size: int, name: str) -> jax.Array:
        return constrain(
            Linear(size, ("embed", None), self.qkv_bias, name=name)(x), "batch", "length"
        )

    def _split_heads(self, y: jax.Array) -> jax.Array:
        y = y.reshape(*y.shape[:2], self.num_heads, -1)
        return constrain(y, "batch", "length", "heads", None)


class _Projections(NamedTuple):
    """A matrix for each head, [heads, size, rank], with its adapter kept apart from it."""

    kernel: jax.Array
    down: Any = None
    up: Any = None

    def rows(self, part: slice) -> _Projections:
        up = None if self.up is None else self.up[:, part]
        return _Projections(self.kernel[:, part], self.down, up)

    def apply(self, x: jax.Array) -> jax.Array:
        """From [batch, time, heads, rank] to [batch, time, heads, size]."""
        y = _matmul("bthr,hsr->bths", x, self.kernel)
        if self.up is None:
            return y
        return y + _matmul("btha,hsa->bths", _matmul("bthr,ar->btha", x, self.down), self.up)

    def fold(self, x: jax.Array) -> jax.Array:
        """The transpose of `apply`."""
        y = _matmul("bths,hsr->bthr", x, self.kernel)
        if self.up is None:
            return y
        return y + _matmul("btha,ar->bthr", _matmul("bths,hsa->btha", x, self.up), self.down)


class _ByHead(nn.Module):
    """Reads the weights of a `Linear` as one matrix for each head. It does not declare that
    matrix, so the engine leaves it in a form that can be sliced."""

    heads: int
    size: int

    @nn.compact
    def __call__(self, rank: int) -> _Projections:
        options = current_context().options
        shape, axes = (self.heads * self.size, rank), ("heads", None)
        kernel = weight(self, "kernel", shape, axes, options.init_std).astype(options.dtype)
        kernel = kernel.reshape(self.heads, self.size, rank)
        if not (adapter := adapter_of(self, shape, axes)):
            return _Projections(kernel)
        down, up = adapter
        return _Projections(kernel, down * options.lora_scale, up.reshape(*kernel.shape[:2], -1))


def _matmul(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return matmul(spec, left, right, current_context().options.dtype)
