"""The linear layer, with its optional low-rank adapter."""

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from ..kernels import tuning
from ..kernels.matmul import project
from ..kernels.quantized import Matrix
from .context import current_context

MATRICES = "matrices"
"""The collection in which a described block lists the weights that decoding may narrow."""
PRODUCT = "product"
"""Names a linear layer's result, for the policies of `remat`."""


class Linear(nn.Module):
    """Inside a block it computes in the model's dtype, and takes LoRA and int8 by itself."""

    features: int
    axes: tuple[str | None, str | None] = (None, None)
    """Logical names of the input and output axes, from which the sharding follows."""
    use_bias: bool = False
    init_std: float | None = None
    dtype: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        options, width, (inputs, outputs) = current_context().options, x.shape[-1], self.axes
        dtype, std = self.dtype or options.dtype, self.init_std
        if std is None:
            std = options.output_std if outputs == "embed" else options.init_std
        kernel = matrix(self, "kernel", (self.features, width), (outputs, inputs), std)
        precision = "default" if self.dtype else options.precision
        y = project(x, kernel, dtype, precision, current_context().real_lengths())
        if adapter := adapter_of(self, (self.features, width), (outputs, inputs)):
            down, up = adapter
            y += project(project(x, down, dtype) * options.lora_scale, up, dtype)
        if self.use_bias:
            y += weight(self, "bias", (self.features,), (outputs,)).astype(y.dtype)
        return checkpoint_name(tuning.for_transfer(y, dtype), PRODUCT)


def adapter_of(
    module: nn.Module, shape: tuple[int, int], axes: tuple[str | None, str | None]
) -> tuple[jax.Array, jax.Array] | None:
    """LoRA's A and B for the module's matrix, [out, in], if the module is among the targets."""
    options = current_context().options
    rank, targets, (features, width) = options.lora_rank, options.lora_targets, shape
    if not rank or (targets is not None and module.name not in targets):
        return None
    down = weight(module, "lora_a", (rank, width), (None, axes[1]), (3 * width) ** -0.5)
    return down, weight(module, "lora_b", (features, rank), (axes[0], None))


def shared_input(x: jax.Array) -> jax.Array:
    """For several `Linear` layers. With one cast, their gradients add up before a collective."""
    return tuning.for_transfer(x, current_context().options.dtype)


def weight(
    module: nn.Module,
    name: str,
    shape: tuple[int, ...],
    axes: tuple[str | None, ...] | None = None,
    std: float = 0.0,
    mean: float = 0.0,
) -> jax.Array:
    """A parameter of `module`, drawn from a normal distribution, with logical axis names."""
    if module.has_variable("params", name):
        return nn.unbox(module.get_variable("params", name))

    def init(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not std:
            return nn.initializers.constant(mean)(key, shape)
        noise = nn.initializers.normal(std)(key, shape)
        return noise + mean if mean else noise

    boxed = nn.with_logical_partitioning(init, axes or (None,) * len(shape))
    return nn.unbox(module.param(name, boxed, shape))


def matrix(
    module: nn.Module, name: str, shape: tuple[int, ...], axes: tuple[str | None, ...], std: float
) -> Matrix:
    """A weight, [..., out, in], that is only ever given to `project`, and so may be narrowed."""
    if current_context().options.describing:
        module.put_variable(MATRICES, name, 0)
    return weight(module, name, shape, axes, std)
