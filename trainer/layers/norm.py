"""LayerNorm and RMSNorm, always computed in float32."""

import flax.linen as nn
import jax

from ..kernels.norm import norm
from .linear import weight


class Norm(nn.Module):
    """LayerNorm over the last axis if `centered`, and otherwise RMSNorm."""

    centered: bool = False
    epsilon: float = 1e-5
    use_bias: bool = False
    scale_offset: float = 0.0
    """Is added to the stored scale."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = x.shape[-1:]
        scale = weight(self, "scale", shape, (None,), mean=1.0 - self.scale_offset)
        if self.scale_offset:
            scale = scale.astype("float32") + self.scale_offset
        bias = weight(self, "bias", shape, (None,)) if self.use_bias else None
        return norm(x, scale, bias, self.centered, self.epsilon)
