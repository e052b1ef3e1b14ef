"""The device mesh, and the rules that map a model's logical axes onto it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, PartitionSpec

from ..core.errors import UserError, unknown

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
_WEIGHT_RULES = {"embed": "fsdp", "heads": "tensor", "mlp": "tensor", "vocab": "tensor"}
_ACTIVATION_RULES = (("heads", "tensor"), ("mlp", "tensor"))


def make_mesh(sizes: Mapping[str, int], dcn_sizes: Mapping[str, int] | None = None) -> Mesh:
    """Axes left out have size 1, and one axis may be -1 to take the remaining devices.
    `dcn_sizes` says which factor of each axis crosses the slower network between slices."""
    for axis, size in (*sizes.items(), *(dcn_sizes or {}).items()):
        if axis not in AXES:
            raise unknown("mesh axis", axis, AXES, f"The axes are {', '.join(AXES)}.")
        if size < 1 and (size != -1 or list(sizes.values()).count(-1) > 1):
            raise UserError(f"mesh {dict(sizes)}: sizes must be positive, with at most one -1.")
    count, fixed = jax.device_count(), abs(math.prod(sizes.values()))
    shape = [count // fixed if sizes.get(axis) == -1 else sizes.get(axis, 1) for axis in AXES]
    if math.prod(shape) != count:
        need = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise UserError(
            f"mesh {dict(sizes)} needs {need} devices, but this run has {count} "
            f"({jax.default_backend()}). Make the sizes multiply to {count}, or simulate devices "
            "on the CPU with the environment variable JAX_NUM_CPU_DEVICES."
        )
    return Mesh(_arrange(shape, dcn_sizes), AXES)


def _arrange(shape: list[int], dcn_sizes: Mapping[str, int] | None) -> np.ndarray:
    """Where devices know of no slices, as CPUs do, each process counts as one."""
    slices = len({getattr(device, "slice_index", 0) for device in jax.devices()})
    if dcn_sizes is None and (slices == 1 or jax.default_backend() != "tpu"):
        return mesh_utils.create_device_mesh(shape)
    parts = slices if slices > 1 else jax.process_count()
    across = [(dcn_sizes or {"data": parts}).get(axis, 1) for axis in AXES]
    within, remainders = np.divmod(shape, across)
    if math.prod(across) != parts or remainders.any():
        raise UserError(
            f"dcn_mesh {dcn_sizes} must multiply to this run's {parts} slices, and each of its "
            f"sizes must divide that axis of the mesh {dict(zip(AXES, shape, strict=True))}."
        )
    return mesh_utils.create_hybrid_device_mesh(
        within.tolist(), across, process_is_granule=slices == 1
    )


def partition_spec(
    names: Sequence[str | None], shape: Sequence[int], sizes: Mapping[str, int]
) -> PartitionSpec:
    """An axis that the mesh does not divide, such as an odd vocabulary, stays whole."""
    axes: list[str | None] = []
    for name, size in zip(names, shape, strict=False):
        axis = _WEIGHT_RULES.get(name or "")
        parts = sizes[axis] if axis and axis not in axes else 1
        axes.append(axis if parts > 1 and size % parts == 0 else None)
    return PartitionSpec(*axes) if any(axes) else PartitionSpec()


@contextlib.contextmanager
def logical_axes(mesh: Mesh, split_rows: bool = True) -> Iterator[None]:
    """While a function is traced, makes its `nn.with_logical_constraint` calls take effect."""
    rules = (("batch", BATCH_AXES if split_rows else None), *_ACTIVATION_RULES)
    if mesh.size == 1:
        yield
        return
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(rules):
        yield
