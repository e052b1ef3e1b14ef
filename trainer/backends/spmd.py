"""One program over global arrays, which the compiler partitions across the mesh."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ..core.axes import logical_axes
from ..core.protocols import Batch, Tree
from ..kernels import tuning
from .base import Backend, shardings_of


class SpmdBackend(Backend):
    """Compiles each step once for the whole mesh."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        used = [f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1]
        self.name = f"SPMD mesh {' '.join(used) or 'data=1'}"

    @property
    def shards_in_step(self) -> int:
        return self.row_shards

    def place(self, batch: Batch, total_rows: int) -> Batch:
        if jax.process_count() == 1:
            return jax.device_put(batch, self.by_rows)
        first = self.local_rows(total_rows).start

        def assemble(local: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(
                (total_rows, *local.shape[1:]),
                self.by_rows,
                lambda index: local[np.arange(total_rows)[index[0]] - first],  # type: ignore[index]
            )

        return jax.tree.map(assemble, batch)

    def compile_update(self, step: Callable[..., Any], state: Tree) -> Callable[..., Any]:
        return jax.jit(
            logical_axes(self.mesh)(step),
            out_shardings=(shardings_of(state), self.replicated),
            donate_argnums=0,
            compiler_options=tuning.compiler_options(self.mesh.size),
        )

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(
            logical_axes(self.mesh)(step),
            out_shardings=self.replicated,
            compiler_options=tuning.compiler_options(self.mesh.size),
        )

    def sum(self, tree: Tree, dtype: str | None = None) -> Tree:
        return tree

    def average(self, tree: Tree) -> Tree:
        return tree

    def gather(self, tree: Tree) -> Tree:
        return tree
