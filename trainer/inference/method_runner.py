"""Any public method of a model, compiled for a mesh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..backends import sharding
from ..core import authors
from ..core.arithmetic import round_up
from ..core.axes import BATCH_AXES, logical_axes
from ..core.errors import unknown
from ..core.protocols import Batch, Tree


def drop_all(path: str) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Output:
    """What a call of a method runner gives."""

    output_batch: Tree
    input_batch: Tree
    """As the method saw it: global, cast, and without padding. Strings are as they were given."""
    summaries: Tree
    module_outputs: Tree


@dataclasses.dataclass(frozen=True)
class Method:
    """A model's method as a pure function, outside training."""

    model: nn.Module
    name: str
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    drops: Callable[[str], bool] = drop_all

    def __post_init__(self) -> None:
        authors.require_method(self.model, self.name)

    def __call__(self, variables: Tree, key: jax.Array, batch: Batch) -> tuple[Tree, Tree, Tree]:
        """The outputs, the summaries, and the intermediates whose own path is not dropped."""

        def call(model: nn.Module) -> Tree:
            with authors.in_authors_terms(batch):
                return getattr(model, self.name)(batch, **self.keywords)

        captures = self.drops is not drop_all
        outputs, sown = self.model.apply(
            variables,
            method=call,
            rngs={"sample": key},
            mutable=["summaries", *["intermediates"] * captures],
            capture_intermediates=captures,
        )
        summaries = _kept(sown.get("summaries", {}), lambda path: False)
        return outputs, summaries, _kept(sown.get("intermediates", {}), self.drops)


def _kept(sown: Tree, drops: Callable[[str], bool]) -> Tree:
    leaves = traverse_util.flatten_dict(sown, sep="/")
    kept = {
        path: calls[0] if isinstance(calls, tuple) and len(calls) == 1 else calls
        for path, calls in leaves.items()
        if not drops(path)
    }
    return traverse_util.unflatten_dict(kept, sep="/")


class MethodRunner:
    """Call it with this process's rows, in any number, or with global arrays such as another
    runner's outputs. Each call draws a fresh key for the model's `sample` stream."""

    def __init__(
        self,
        method: Method,
        variables: Tree,
        key: jax.Array,
        mesh: Mesh,
        partitions: tuple[Tree, Tree],
        dtype: str | None,
    ) -> None:
        """`partitions` are those of the inputs and the outputs."""
        self._method, self._variables, self._mesh, self._dtype = method, variables, mesh, dtype
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        self._key, self._calls = np.asarray(jax.random.key_data(key) if is_typed else key), 0
        self._inputs, self._outputs = (_as_specs(partition, mesh) for partition in partitions)
        self._compiled = jax.jit(logical_axes(mesh)(self._run), static_argnums=0)

    def __call__(self, input_batch: Tree) -> Output:
        leaves, tree = jax.tree.flatten(input_batch, is_leaf=_is_list_of_text)
        complete = sharding.complete_partition_spec_tree(tree, self._inputs)
        specs = tree.flatten_up_to(complete)  # type: ignore[attr-defined]
        placed = [
            None if sharding.is_text(leaf) else self._place(leaf, spec)
            for leaf, spec in zip(leaves, specs, strict=True)
        ]
        self._calls += 1
        outputs, seen, *sown = self._compiled(tree, self._variables, self._key, self._calls, placed)
        seen = [leaf if array is None else array for leaf, array in zip(leaves, seen, strict=True)]
        return Output(outputs, jax.tree.unflatten(tree, seen), *sown)

    def _place(self, leaf: Any, spec: PartitionSpec | None) -> dict[str, Any]:
        if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
            return {"rows": leaf}
        array = np.asarray(leaf)
        spec = PartitionSpec(*tuple(spec or ())[: array.ndim])
        shards, processes = self._shards(spec[0] if spec else None), jax.process_count()
        placement = NamedSharding(self._mesh, spec)
        if shards > 1 and processes > 1:
            array = sharding.replicate_to_local_data(array)
        rows = len(array) if array.ndim else 0
        padded = sharding.pad_rows(array, round_up(rows, shards)) if rows else array
        placed: dict[str, Any] = {
            "rows": jax.make_array_from_callback(padded.shape, placement, padded.__getitem__)
        }
        if padded is not array:
            placed[sharding.DISPATCH_KEY] = np.eye(len(padded), rows, dtype=bool)
        return placed

    def _run(self, tree: Any, variables: Tree, key: Any, call: Any, placed: list[Any]) -> Any:
        logical = sharding.dispatch_input_batch(placed, batch_axis_names=())
        seen = [leaf and cast_floats(leaf["rows"], self._dtype) for leaf in logical]
        key = jax.random.fold_in(jax.random.wrap_key_data(key), call)
        outputs, *sown = self._method(variables, key, jax.tree.unflatten(tree, seen))
        specs = sharding.complete_partition_spec_tree(jax.tree.structure(outputs), self._outputs)
        outputs = jax.tree.map(self._constrain, outputs, specs)
        return outputs, seen, *jax.tree.map(lambda x: self._constrain(x, None), sown)

    def _constrain(self, x: Any, spec: PartitionSpec | None) -> jax.Array:
        """An axis that the array lacks, or that the devices do not divide, stays whole."""
        sizes = zip(jnp.shape(x), tuple(spec or ()), strict=False)
        axes = [None if size % self._shards(axis) else axis for size, axis in sizes]
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, PartitionSpec(*axes)))

    def _shards(self, axes: Any) -> int:
        return math.prod(self._mesh.shape[axis] for axis in jax.tree.leaves(axes))


def cast_floats(tree: Tree, dtype: str | None) -> Tree:
    def cast(x: Any) -> Any:
        return x.astype(dtype) if dtype and jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(cast, tree)


def _as_specs(partition: Tree, mesh: Mesh) -> Tree:
    named = {
        "full": PartitionSpec(mesh.axis_names),
        "batch": PartitionSpec(tuple(axis for axis in BATCH_AXES if axis in mesh.shape)),
        "replicated": PartitionSpec(),
    }

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.lower() not in named:
            raise unknown("partition", leaf, named)
        return named[leaf.lower()] if isinstance(leaf, str) else leaf

    return jax.tree.map(spec, partition)


def _is_list_of_text(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and isinstance(node[0], str | bytes)
