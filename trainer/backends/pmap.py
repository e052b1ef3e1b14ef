"""Data parallelism with `jax.pmap`: every device holds the whole state and some of the rows."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from ..core.protocols import Batch, Tree
from .base import Backend, view_on

_AXIS = "data"


class PmapBackend(Backend):
    """Runs each step on every device, and sums across them."""

    name = "pmap"

    def __init__(self) -> None:
        devices = sorted(jax.devices(), key=lambda device: device.process_index)
        super().__init__(Mesh(np.array(devices), (_AXIS,)))

    @property
    def shards_in_step(self) -> int:
        return 1

    def place(self, batch: Batch, total_rows: int) -> Batch:
        shape = (jax.local_device_count(), total_rows // self.row_shards)
        return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), batch)

    def compile_update(self, step: Callable[..., Any], state: Tree) -> Callable[..., Any]:
        return self._map(step, donate=(0,))

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return self._map(step, donate=())

    def sum(self, tree: Tree, dtype: str | None = None) -> Tree:
        if dtype in (None, "float32") or self.mesh.size == 1:
            return jax.lax.psum(tree, _AXIS)
        narrow = jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, tree)
        return jax.tree.map(lambda x, y: y.astype(x.dtype), tree, jax.lax.psum(narrow, _AXIS))

    def average(self, tree: Tree) -> Tree:
        def agreed(x: jax.Array) -> jax.Array:
            is_float = jax.numpy.issubdtype(x.dtype, np.floating)
            return jax.lax.pmean(x, _AXIS) if is_float else jax.lax.pmax(x, _AXIS)

        return jax.tree.map(agreed, tree)

    def gather(self, tree: Tree) -> Tree:
        return jax.lax.all_gather(tree, _AXIS, tiled=True)

    def _map(self, step: Callable[..., Any], donate: tuple[int, ...]) -> Callable[..., Any]:
        step = nn.intercept_methods(_share_batch_statistics)(step)
        mapped = jax.pmap(step, _AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=donate)
        if jax.process_count() == 1:
            return mapped

        # Across processes, pmap takes and returns arrays that know only the local devices.
        def across_processes(state: Tree, batch: Batch) -> Tree:
            return view_on(self.mesh, mapped(view_on(self.mesh.local_mesh, state), batch))

        return across_processes


def _share_batch_statistics(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Makes BatchNorm see the rows of all devices, as it does on a mesh."""
    if isinstance(context.module, nn.BatchNorm) and context.module.axis_name is None:
        object.__setattr__(context.module, "axis_name", _AXIS)
    return call(*args, **kwargs)
