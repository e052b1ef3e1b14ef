"""Multi-head self-attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.axes import constrain
from ..core.errors import UserError
from ..kernels.masks import AttentionMask
from ..kernels.rotary import rotate
from .cache import attend
from .context import Context
from .linear import Linear, shared_input, weight
from .rope import Rope


class Attention(nn.Module):
    """From [batch, time, width] to the same. Groups of query heads share a key-value head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None = None
    window: int | None = None
    """How many tokens back a token sees, itself included."""
    causal: bool = True
    scale: float | None = None
    """Of the scores; by default one over the root of `head_dim`."""
    query_norm: nn.Module | None = None
    key_norm: nn.Module | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    softcap: float | None = None
    """Bounds the scores smoothly, as cap * tanh(scores / cap)."""
    use_sinks: bool = False
    """Gives each head a learned score that takes a share of its softmax, and adds nothing."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        x = shared_input(x)
        query = self._heads("query", x, self.num_heads)
        key, value = (self._heads(name, x, self.num_kv_heads) for name in ("key", "value"))
        query = self.query_norm(query) if self.query_norm else query
        key = self.key_norm(key) if self.key_norm else key
        if self.rope:
            rotation = context.rotation(self.rope, self.head_dim)
            query, key = rotate(query, rotation), rotate(key, rotation)
        y = attend(self, query, key, value, context, self._mask(x, context), self.scale)
        return self._output(y, x.shape[-1])

    def position_bias(self, distance: jax.Array) -> jax.Array | None:
        """Override it to add to the scores. `distance`, [n], is a query's position less a key's;
        the result is [num_heads, n]. It may create parameters."""
        return None

    def _heads(self, name: str, x: jax.Array, count: int) -> jax.Array:
        """[batch, time, count, head_dim]."""
        y = Linear(count * self.head_dim, ("embed", "heads"), self.qkv_bias, name=name)(x)
        y = y.reshape(*x.shape[:2], count, self.head_dim)
        return constrain(y, "batch", "length", "heads", None)

    def _mask(self, x: jax.Array, context: Context) -> AttentionMask:
        sinks = weight(self, "sinks", (self.num_heads,), ("heads",)) if self.use_sinks else None
        return AttentionMask(
            window=self.window,
            causal=self.causal,
            prefix=self._prefix(context),
            bias=self._bias(x, context),
            softcap=self.softcap,
            sinks=None if sinks is None else jnp.float32(sinks),
        )

    def _output(self, y: jax.Array, width: int) -> jax.Array:
        y = constrain(y, "batch", "length", "heads", None).reshape(*y.shape[:2], -1)
        return Linear(width, ("heads", "embed"), self.out_bias, name="out")(y)

    def _bias(self, x: jax.Array, context: Context) -> jax.Array | None:
        if type(self).position_bias is Attention.position_bias:
            return None if context.bias is None else context.bias[0]
        length = context.placement.capacity if context.placement else x.shape[1]
        distance = jnp.arange(1 - length, length)
        bias = self.position_bias(distance)
        if bias is not None and bias.shape != (self.num_heads, len(distance)):
            raise UserError(
                f"{type(self).__name__}.position_bias must return [num_heads, distances], here "
                f"{[self.num_heads, len(distance)]}, not {list(bias.shape)}."
            )
        return bias

    def _prefix(self, context: Context) -> tuple[jax.Array, ...] | None:
        """Prefix tuning's keys and values, which every token sees."""
        options = context.options
        if not options.prefix_length:
            return None
        shape = (options.prefix_length, self.num_kv_heads, self.head_dim)
        return tuple(
            weight(self, f"prefix_{name}", shape, (None, "heads", None), options.init_std)
            for name in ("key", "value")
        )
