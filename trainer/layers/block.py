"""One transformer block."""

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
        rate, keys, given = context.options.dropout, context.row_keys, x
        if self.attention:
            y = checked(self.attention, _normed(self.attention_norm, x), context)
            y = _normed(self.attention_output_norm, y)
            x = constrain(x + dropout(y, rate, fold(keys, 0)), "batch", "length")
        if self.mlp:
            y = checked(self.mlp, _normed(self.mlp_norm, given if self.parallel else x))
            y = _normed(self.mlp_output_norm, y)
            x = constrain(x + dropout(y, rate, fold(keys, 1)), "batch", "length")
        return x


def _normed(norm: nn.Module | None, x: jax.Array) -> jax.Array:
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
