"""One pre-norm transformer block."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from ..core.axes import constrain
from ..core.contracts import Tree
from ..layers.attention import KEPT, Sight, attend
from ..layers.dropout import dropout, fold
from ..layers.linear import Linear, weight
from ..layers.norm import Norm
from ..layers.rope import Rotation, rotate
from .activations import activate
from .config import Architecture, DecoderConfig
from .mixture import Mixture

_policies = jax.checkpoint_policies
_REMAT_POLICIES = {
    "elementwise": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(KEPT)
    ),
    "dots": _policies.dots_with_no_batch_dims_saveable,
    "full": _policies.nothing_saveable,
}


class Layout(NamedTuple):
    """Where the tokens of a batch stand. It is the same for every block."""

    rotation: Rotation | None = None
    segment_ids: jax.Array | None = None
    real: jax.Array | None = None
    """Where there is no padding."""


def make_norm(shape: Architecture, name: str) -> Norm:
    return Norm(shape.norm == "layer", shape.norm_epsilon, "norm" in shape.biases, name=name)


def _linear(
    config: DecoderConfig, name: str, size: int, axes: tuple[str, str], bias: str
) -> Linear:
    std = config.output_std if axes[1] == "embed" else config.init_std
    rank = config.lora_rank if name in config.lora_targets else 0
    use_bias = bias in config.architecture.biases
    return Linear(size, axes, config.dtype, use_bias, std, rank, config.lora_scale, name=name)


class Attention(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(self, x: jax.Array, layout: Layout, cache: Any) -> tuple[jax.Array, Any]:
        config, shape = self.config, self.config.architecture

        def heads(name: str, count: int) -> jax.Array:  # [batch, time, count, head_dim]
            y = _linear(config, name, count * shape.head_dim, ("embed", "heads"), "qkv")(x)
            y = y.reshape(*x.shape[:2], count, shape.head_dim)
            return constrain(y, "batch", "length", "heads", None)

        query = heads("query", shape.num_heads)
        key, value = heads("key", shape.num_kv_heads), heads("value", shape.num_kv_heads)
        if shape.qk_norm:
            query = Norm(False, shape.norm_epsilon, name="query_norm")(query)
            key = Norm(False, shape.norm_epsilon, name="key_norm")(key)
        if layout.rotation is not None:
            query, key = rotate(query, layout.rotation), rotate(key, layout.rotation)
        prefix = None
        if config.prefix_length:
            size = (config.prefix_length, shape.num_kv_heads, shape.head_dim)
            prefix = tuple(
                weight(self, f"prefix_{name}", size, (None, "heads", None), config.init_std)
                for name in ("key", "value")
            )
        window = shape.sliding_window
        if cache is None:
            sight = Sight(layout.segment_ids, window, shape.causal, prefix)
            y = attend(query, key, value, sight, config.dtype)
        else:
            y, cache = cache.attend(query, key, value, window, config.dtype, prefix)
        y = constrain(y, "batch", "length", "heads", None)
        out = _linear(config, "out", shape.model_dim, ("heads", "embed"), "out")
        return out(y.reshape(*x.shape[:2], -1)), cache


class Mlp(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config, shape = self.config, self.config.architecture
        names = ("gate", "up") if shape.gated_mlp else ("up",)
        y = activate(
            shape.activation,
            *(_linear(config, n, shape.mlp_dim, ("embed", "mlp"), "mlp")(x) for n in names),
        )
        y = constrain(y, "batch", "length", "mlp")
        return _linear(config, "down", shape.model_dim, ("mlp", "embed"), "mlp")(y)


class Block(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, layout: Layout, row_keys: jax.Array | None = None, cache: Any = None
    ) -> tuple[jax.Array, Any, jax.Array | None]:
        """Returns the new `x`, the new cache and, with experts, how each row was routed."""
        config, shape = self.config, self.config.architecture
        y = make_norm(shape, "attention_norm")(x)
        y, cache = Attention(config, name="attention")(y, layout, cache)
        x += dropout(y, config.dropout, fold(row_keys, 0))
        y, routing = make_norm(shape, "mlp_norm")(constrain(x, "batch", "length")), None
        if shape.num_experts:
            y, routing = Mixture(config, name="mlp")(y, layout.real)
        else:
            y = Mlp(config, name="mlp")(y)
        x += dropout(y, config.dropout, fold(row_keys, 1))
        return constrain(x, "batch", "length"), cache, routing


@functools.partial(jax.jit, static_argnums=0)
def apply_block(config: DecoderConfig, params: Tree, *inputs: Any) -> tuple[Any, ...]:
    """A block as a compiled function of its weights, so that all layers share one trace."""
    apply: Any = Block(config, parent=None).apply
    if config.remat != "none":
        apply = jax.checkpoint(apply, policy=_REMAT_POLICIES[config.remat])
    return apply({"params": params}, *inputs)
