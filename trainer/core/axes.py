"""The axes of a mesh, and the rules that map a model's logical axes onto them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import PartitionSpec

from .errors import UserError

Rules = Mapping[str, tuple[str, ...]]

# From the axis that needs the slowest network to the one that needs the fastest.
AXES = ("data", "stage", "fsdp", "expert", "sequence", "tensor")
BATCH_AXES = ("data", "fsdp", "expert")

_MODEL_RULES: Rules = {"experts": ("expert",)} | dict.fromkeys(
    ("heads", "mlp", "vocab"), ("tensor",)
)
WEIGHT_RULES: Rules = {**_MODEL_RULES, "embed": ("fsdp", "expert", "sequence", "stage")}
_ROW_RULES: Rules = {
    "batch": BATCH_AXES,
    "length": ("sequence",),
    "scored_length": ("sequence", "stage"),
    "whole_length_heads": ("tensor", "sequence"),
}


def partition_spec(
    names: Sequence[str | None], shape: Sequence[int], sizes: Mapping[str, int], rules: Rules
) -> PartitionSpec:
    """Each mesh axis is used once, and only where it divides: an odd vocabulary stays whole."""
    free, spec = {axis: parts for axis, parts in sizes.items() if parts > 1}, []
    for name, size in zip(names, shape, strict=False):
        taken = []
        for axis in rules.get(name or "", ()):
            if axis in free and size % free[axis] == 0:
                size //= free.pop(axis)
                taken.append(axis)
        spec.append(tuple(taken) or None)
    return PartitionSpec(*spec) if any(spec) else PartitionSpec()


@contextlib.contextmanager
def logical_axes(mesh: Any, split_rows: bool = True) -> Iterator[None]:
    """While a function is traced, makes its constraints take effect, Linen's own too."""
    if mesh.size == 1:
        yield
        return
    rules = {**_MODEL_RULES, **_ROW_RULES} if split_rows else WEIGHT_RULES
    present = [(name, tuple(a for a in axes if a in mesh.shape)) for name, axes in rules.items()]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(present):
        yield


def open_axes() -> dict[str, int]:
    """While tracing: the sizes of the mesh axes that the compiler has yet to split work over."""
    mesh = jax.sharding.get_abstract_mesh()
    return {axis: mesh.shape[axis] for axis in mesh.auto_axes if mesh.shape[axis] > 1}


def spec_of(shape: Sequence[int], *names: str | None) -> PartitionSpec:
    rules: Any = dict(nn.get_logical_axis_rules())
    return partition_spec(names, shape, open_axes(), rules)


def constrain(x: jax.Array, *names: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, spec_of(x.shape, *names)) if open_axes() else x


def constrain_weight(x: jax.Array, *names: str | None) -> jax.Array:
    """Splits `x` as a weight with these axes is stored."""
    spec = partition_spec(names, x.shape, open_axes(), WEIGHT_RULES)
    return jax.lax.with_sharding_constraint(x, spec) if open_axes() else x


def per_shard(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Runs `function` on each device's own part, for work whose loops depend on the data. Axes
    that the specs of `inputs` do not name are still left to the compiler."""
    named = set(jax.tree.leaves([tuple(spec) for spec in jax.tree.leaves(inputs)]))
    if not named:
        return function
    idle = set(jax.sharding.get_abstract_mesh().auto_axes) - set(open_axes())
    return jax.shard_map(
        function, in_specs=inputs, out_specs=outputs, axis_names=named | idle, check_vma=False
    )


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Like `per_shard`, but manual over all axes, for a kernel that the compiler cannot split."""
    rest = set(jax.sharding.get_abstract_mesh().auto_axes)
    if not open_axes():
        return function
    return jax.shard_map(
        function, in_specs=inputs, out_specs=outputs, axis_names=rest, check_vma=False
    )


def shards_of(spec: PartitionSpec, axis: int) -> int:
    """Into how many parts `spec` splits that axis of an array."""
    return math.prod(open_axes()[name] for name in jax.tree.leaves(tuple(spec)[axis : axis + 1]))


def require_divides(axis: str, parts: int, size: int, what: str) -> None:
    if size % parts:
        fits = [n for n in range(1, size + 1) if size % n == 0]
        nearest = [n for n in fits if n < parts][-2:] + [n for n in fits if n > parts][:2]
        raise UserError(
            f"The mesh's {axis} axis ({parts}) must divide the {size} {what}. "
            f"Sizes that do: {nearest}."
        )
