"""What the two backends share. Outside a compiled step, all arrays are global arrays on `mesh`."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core import hardware
from ..core.axes import AXES, BATCH_AXES, WEIGHT_RULES, partition_spec
from ..core.errors import UserError
from ..core.protocols import Batch, Tree
from ..distributed import processes
from ..kernels import target

_SMALL_STATE = 2**24


class Backend(abc.ABC):
    """Places state and batches, compiles steps and sums across replicas.

    A step is written once, as a function of a state and a batch. It calls `sum` and `gather`
    wherever it has seen only its own rows.
    """

    name: str

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.sizes = {axis: mesh.shape.get(axis, 1) for axis in AXES}
        row_axes = tuple(axis for axis in BATCH_AXES if axis in mesh.shape)
        self.by_rows = NamedSharding(mesh, PartitionSpec(row_axes))
        self.row_shards = math.prod(self.sizes[axis] for axis in BATCH_AXES)

    @property
    @abc.abstractmethod
    def shards_in_step(self) -> int:
        """How many shards of rows the batch has, as a step sees it."""

    @abc.abstractmethod
    def place(self, batch: Batch, total_rows: int) -> Batch:
        """Readies this process's `local_rows` of a batch for a compiled step."""

    @abc.abstractmethod
    def compile_update(self, step: Callable[..., Any], state: Tree) -> Callable[..., Any]:
        """Compiles `step(state, batch) -> (state, results)`, donating the state."""

    @abc.abstractmethod
    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `step(params, batch) -> results`. Every process gets all the results."""

    @abc.abstractmethod
    def sum(self, tree: Tree, dtype: str | None = None) -> Tree:
        """Inside a step: adds up what each replica has summed over its own rows. Matrices may
        be sent in `dtype`."""

    @abc.abstractmethod
    def average(self, tree: Tree) -> Tree:
        """Inside a step: makes the replicas agree on state that each has updated for itself."""

    @abc.abstractmethod
    def gather(self, tree: Tree) -> Tree:
        """Inside a step: joins the replicas' per-row arrays in the order of the global batch."""

    def local_rows(self, total_rows: int) -> range:
        indices = self.by_rows.addressable_devices_indices_map((total_rows,)).values()
        spans = [range(total_rows)[index[0]] for index in indices if index]
        return range(min(span.start for span in spans), max(span.stop for span in spans))

    def lay_out(self, shapes: Tree) -> Tree:
        """Gives each abstract array the sharding that its logical axis names call for."""

        def with_sharding(leaf: Any) -> jax.ShapeDtypeStruct:
            array = leaf.value if isinstance(leaf, nn.Partitioned) else leaf
            spec = partition_spec(getattr(leaf, "names", ()), array.shape, self.sizes, WEIGHT_RULES)
            sharding = NamedSharding(self.mesh, spec)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(with_sharding, shapes, is_leaf=lambda x: isinstance(x, nn.Partitioned))

    @functools.cached_property
    def memory(self) -> int:
        """The bytes that JAX may take on a device. All processes get the same answer, so that
        they choose the same step."""
        return min(processes.exchange("main", hardware.memory(self.mesh.local_devices[0])))

    def require_room(self, layout: Tree) -> None:
        needed, room = bytes_on_a_device(layout), hardware.memory(self.mesh.local_devices[0])
        if needed > room:
            raise UserError(
                f"With {self.name}, each device would hold {needed / 1e9:,.1f} GB of state, but "
                f"has {room / 1e9:,.1f} GB. Use a mesh that splits the model, such as "
                "--fdl.mesh=\"{'fsdp': -1}\", on enough devices: --mode=inspect tells how many."
            )

    def create(self, make: Callable[..., Tree], layout: Tree, given: Tree, seed: int) -> Tree:
        """Runs `make(given, seed)` so that each device only ever holds its part of the result."""
        # Optimizing the program would take longer than drawing a small model's weights.
        is_small = sum(array.size for array in jax.tree.leaves(layout)) < _SMALL_STATE
        options = (
            {"xla_backend_optimization_level": 0} if is_small and target.current().is_cpu else None
        )
        compiled = jax.jit(
            make, out_shardings=shardings_of(layout), donate_argnums=0, compiler_options=options
        )
        return compiled(given, np.uint32(seed))

    def replicas(self) -> list[Mesh]:
        """Groups of devices that each hold a whole copy of the weights."""
        groups = self.mesh.devices.reshape(-1, 1, *(self.sizes[axis] for axis in AXES[1:]))
        return [Mesh(group, AXES) for group in groups]

    def first_replica(self) -> Any:
        """The first of `replicas`. This also works on an abstract mesh."""
        if isinstance(self.mesh, Mesh):
            return self.replicas()[0]
        return self.mesh.update(axis_sizes=(1, *self.mesh.axis_sizes[1:]))

    def teams(self) -> tuple[int, list[int]]:
        """Processes that share copies of the weights form a team, known by its first process.
        Returns this process's team, and all teams."""
        groups = {frozenset(d.process_index for d in m.devices.flat) for m in self.replicas()}
        if sum(map(len, groups)) > jax.process_count():
            raise UserError(
                f"With {self.name}, a copy of the weights takes part of a process's devices and "
                "part of another's. To decode, give each copy whole processes, or keep it in one."
            )
        own = next(group for group in groups if jax.process_index() in group)
        return min(own), sorted(map(min, groups))

    def __str__(self) -> str:
        devices = self.mesh.devices.ravel()
        spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        return f"{len(devices)} x {devices[0].device_kind}{spread}, {self.name}"


def shardings_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array.sharding, tree)


def bytes_on_a_device(layout: Tree) -> int:
    leaves = jax.tree.leaves(layout)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def view_on(mesh: Mesh, tree: Tree) -> Tree:
    """The same buffers, without a copy, as arrays on a mesh with fewer or more replicas."""
    devices = set(mesh.devices.flat)

    def view(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        pieces = [shard.data for shard in array.addressable_shards if shard.device in devices]
        sharding = NamedSharding(mesh, array.sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, sharding, pieces)

    return jax.tree.map(view, tree)
