"""The linear layer, with its optional low-rank adapter."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core import hardware
from .products import product
from .quantized import Int8Matrix

Matrix = jax.Array | Int8Matrix


def project(x: jax.Array, matrix: Matrix, dtype: str, transposed: bool = False) -> jax.Array:
    """`x @ matrix` over the last axis of `x`; `transposed` takes a matrix stored [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    spec = "ni,oi->no" if transposed else "ni,io->no"
    if isinstance(matrix, Int8Matrix):
        y = matrix.multiply(spec, rows, dtype)
    elif len(rows) == 1 and dtype != "float32" and hardware.on_cpu():
        # XLA's fast bfloat16 kernels for the CPU need two rows.
        y = product(spec, jnp.pad(rows, ((0, 1), (0, 0))), matrix, dtype)[:1]
    else:
        y = product(spec, rows, matrix, dtype)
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
        kernel = weight(self, "kernel", (width, self.features), self.axes, self.init_std)
        y = project(x, kernel, self.dtype)
        if rank:
            down = weight(self, "lora_a", (width, rank), (inputs, None), (3 * width) ** -0.5)
            up = weight(self, "lora_b", (rank, self.features), (None, outputs))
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
    return module.param(name, nn.with_logical_partitioning(init, axes), shape)
