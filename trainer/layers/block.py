"""Transformer blocks."""

from typing import Any

import flax.linen as nn
import jax

from ..core.axes import constrain
from ..core.errors import UserError
from .context import Context
from .dropout import dropout, fold


class Block(nn.Module):
    """Attention and then an MLP, each after its norm and added to the residual stream. Any
    part may be None, to leave it out."""

    attention: nn.Module | None
    mlp: nn.Module | None
    attention_norm: nn.Module | None
    mlp_norm: nn.Module | None
    attention_output_norm: nn.Module | None = None
    mlp_output_norm: nn.Module | None = None
    parallel: bool = False
    """Whether the MLP reads the block's input, as attention does."""

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        given, x = x, self._attend(x, context)
        if self.mlp:
            y = checked(self.mlp, normed(self.mlp_norm, given if self.parallel else x))
            x = add_to_stream(x, normed(self.mlp_output_norm, y), context, 1)
        return x

    @nn.nowrap
    def _attend(self, x: jax.Array, context: Context) -> jax.Array:
        if not self.attention:
            return x
        y = checked(self.attention, normed(self.attention_norm, x), context)
        return add_to_stream(x, normed(self.attention_output_norm, y), context, 0)


class PostNormBlock(nn.Module):
    """The original Transformer's block, in which each norm follows the residual sum."""

    attention: nn.Module
    mlp: nn.Module
    attention_norm: nn.Module
    mlp_norm: nn.Module

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        x = add_to_stream(x, checked(self.attention, x, context), context, 0)
        x = checked(self.attention_norm, x)
        return checked(self.mlp_norm, add_to_stream(x, checked(self.mlp, x), context, 1))


def add_to_stream(x: jax.Array, y: jax.Array, context: Context, number: int) -> jax.Array:
    """The residual sum. Each `number` in a block has its own dropout mask."""
    y = dropout(y, context.options.dropout, fold(context.row_keys, number))
    return constrain(x + y, "batch", "length")


def normed(norm: nn.Module | None, x: jax.Array) -> jax.Array:
    return checked(norm, x) if norm else x


def checked(layer: nn.Module, x: jax.Array, *others: Any) -> jax.Array:
    """Calls a layer that must keep its input's shape. Another shape might broadcast unnoticed."""
    y = layer(x, *others)
    if getattr(y, "shape", None) != x.shape:
        found = list(y.shape) if hasattr(y, "shape") else type(y).__name__
        raise UserError(
            f"{type(layer).__name__}, as {layer.name or 'a block'}, returned {found}. A layer must "
            f"return one array of its input's shape, [batch, time, width], here {list(x.shape)}."
        )
    return y
