"""The linear layer, with its optional low-rank adapter."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core import hardware
from .products import product, product_in_place
from .quantized import Int8Matrix

Matrix = jax.Array | Int8Matrix
_FEW_ROWS = 128
_MOST_ROWS_READ_IN_PLACE = 4


def project(x: jax.Array, matrix: Matrix, dtype: str) -> jax.Array:
    """Maps the last axis of `x` through a matrix stored [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    is_few = hardware.on_cpu() and len(rows) <= _FEW_ROWS
    if isinstance(matrix, Int8Matrix):
        y = matrix.multiply(rows, dtype)
    elif is_few and matrix.dtype == jnp.bfloat16 and len(rows) <= _MOST_ROWS_READ_IN_PLACE:
        y = product_in_place(rows.astype(dtype).astype(jnp.float32), matrix, jnp.float32)
    elif is_few:
        y = product("oi,ni->no", matrix, rows, dtype)
    else:
        y = product("ni,oi->no", rows, matrix, dtype)
    return y.reshape(*x.shape[:-1], -1)


class Linear(nn.Module):
    features: int
    axes: tuple[str, str]
    """Logical names of the input and output axes, from which the sharding follows."""
    dtype: str = "float32"
    use_bias: bool = False
    init_std: float = 0.02
    lora_rank: int = 0
    lora_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs, outputs = self.axes
        width, rank = x.shape[-1], self.lora_rank
        kernel = weight(self, "kernel", (self.features, width), (outputs, inputs), self.init_std)
        y = project(x, kernel, self.dtype)
        if rank:
            down = weight(self, "lora_a", (rank, width), (None, inputs), (3 * width) ** -0.5)
            up = weight(self, "lora_b", (self.features, rank), (outputs, None))
            y += project(project(x, down, self.dtype) * self.lora_scale, up, self.dtype)
        if self.use_bias:
            y += weight(self, "bias", (self.features,), (outputs,))
        # Accelerators are short of bandwidth; on the CPU each conversion is the larger cost.
        return y if hardware.on_cpu() else y.astype(self.dtype)


def weight(
    module: nn.Module,
    name: str,
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    std: float = 0.0,
    mean: float = 0.0,
) -> jax.Array:
    """A parameter of `module`, drawn from a normal distribution, with logical axis names."""
    if module.has_variable("params", name):
        return nn.unbox(module.get_variable("params", name))
    init = nn.initializers.normal(std) if std else nn.initializers.constant(mean)
    return nn.unbox(module.param(name, nn.with_logical_partitioning(init, axes), shape))
