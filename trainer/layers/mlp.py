"""The feed-forward layer."""

import flax.linen as nn
import jax

from ..core.axes import constrain
from ..kernels.activations import Activation, activate
from .linear import Linear, shared_input


class Mlp(nn.Module):
    """From [batch, time, width] to the same, one token at a time."""

    hidden_dim: int
    activation: Activation = "gelu_tanh"
    gated: bool = False
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = shared_input(x)
        names = ("gate", "up") if self.gated else ("up",)
        ups = (Linear(self.hidden_dim, ("embed", "mlp"), self.use_bias, name=n)(x) for n in names)
        y = constrain(activate(self.activation, *ups), "batch", "length", "mlp")
        return Linear(x.shape[-1], ("mlp", "embed"), self.use_bias, name="down")(y)
