"""Arranges the devices as a mesh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ..core.axes import AXES
from ..core.errors import UserError, unknown


def make_mesh(sizes: Mapping[str, int], dcn_sizes: Mapping[str, int] | None = None) -> Mesh:
    """`dcn_sizes` says which factor of each axis crosses the slower network between slices."""
    _check_axes(dcn_sizes or {})
    advice = "simulate devices on the CPU with the environment variable JAX_NUM_CPU_DEVICES"
    shape = mesh_shape(sizes, jax.device_count(), jax.default_backend(), advice)
    return Mesh(_arrange(shape, dcn_sizes), AXES)


def mesh_shape(sizes: Mapping[str, int], count: int, kind: str, advice: str) -> list[int]:
    """Axes left out have size 1, and one axis may be -1 to take the remaining devices."""
    _check_axes(sizes)
    fixed = abs(math.prod(sizes.values()))
    shape = [count // fixed if sizes.get(axis) == -1 else sizes.get(axis, 1) for axis in AXES]
    if math.prod(shape) != count:
        need = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise UserError(
            f"mesh {dict(sizes)} needs {need} devices, but this run has {count} ({kind}). "
            f"Make the sizes multiply to {count}, or {advice}."
        )
    return shape


def _check_axes(sizes: Mapping[str, int]) -> None:
    for axis, size in sizes.items():
        if axis not in AXES:
            raise unknown("mesh axis", axis, AXES, f"The axes are {', '.join(AXES)}.")
        if size < 1 and (size != -1 or list(sizes.values()).count(-1) > 1):
            raise UserError(f"mesh {dict(sizes)}: sizes must be positive, with at most one -1.")


def arranged(shape: list[int], devices: Sequence[Any]) -> np.ndarray:
    """Within one slice. A side of a TPU slice may be shared among several axes."""
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


def _arrange(shape: list[int], dcn_sizes: Mapping[str, int] | None) -> np.ndarray:
    """Where devices know of no slices, as CPUs do, each process counts as one."""
    slices = len({getattr(device, "slice_index", 0) for device in jax.devices()})
    if dcn_sizes is None and (slices == 1 or jax.default_backend() != "tpu"):
        return arranged(shape, jax.devices())
    parts = slices if slices > 1 else jax.process_count()
    across = [(dcn_sizes or {"data": parts}).get(axis, 1) for axis in AXES]
    within, remainders = np.divmod(shape, across)
    if math.prod(across) != parts or remainders.any():
        raise UserError(
            f"dcn_mesh {dcn_sizes} must multiply to this run's {parts} slices, and each of its "
            f"sizes must divide that axis of the mesh {dict(zip(AXES, shape, strict=True))}."
        )
    return mesh_utils.create_hybrid_device_mesh(
        within.tolist(), across, process_is_granule=slices == 1, allow_split_physical_axes=True
    )
