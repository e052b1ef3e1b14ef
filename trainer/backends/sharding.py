"""Rows between the hosts and a mesh: padding, dispatch, gathering, and trees of partition specs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from ..core.protocols import Tree

DISPATCH_KEY = "__physical_to_logical_batch_dispatch"


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def is_text(value: Any) -> bool:
    """Strings stay on the host."""
    return not isinstance(value, Mapping | jax.Array) and np.asarray(value).dtype.kind in "OSU"


def dispatch_input_batch(batch: Tree, *, batch_axis_names: str | Sequence[str] = "data") -> Tree:
    """Turns padded, physical rows into logical ones, inside or outside `jit`.

    A dict that has a boolean matrix [physical, logical] under `DISPATCH_KEY` loses it, and all
    that it holds is reduced to the logical rows. Rows are picked, not multiplied, so whatever is
    in the padding reaches nothing. Under a mesh, rows are first split over `batch_axis_names`.
    """
    axes = (batch_axis_names,) if isinstance(batch_axis_names, str) else tuple(batch_axis_names)
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and (missing := set(axes) - set(mesh.axis_names)):
        raise ValueError(f"The mesh has no axis {sorted(missing)}, only {mesh.axis_names}.")

    def split(x: Any) -> Any:
        if not axes or not set(axes) <= set(mesh.auto_axes) or not jnp.ndim(x):
            return x
        divides = len(x) % np.prod([mesh.shape[axis] for axis in axes]) == 0
        return jax.lax.with_sharding_constraint(x, PartitionSpec(axes)) if divides else x

    def dispatch(node: Any) -> Any:
        if not _dispatches(node):
            return node
        matrix = jnp.asarray(node[DISPATCH_KEY]) != 0

        def pick(path: Any, x: Any) -> jax.Array:
            if matrix.ndim != 2 or jnp.shape(x)[:1] != matrix.shape[:1]:
                raise ValueError(
                    f"batch{jax.tree_util.keystr(path)} has shape {jnp.shape(x)}, but the dispatch "
                    f"matrix, [physical rows, logical rows], has {matrix.shape}."
                )
            rows = jnp.asarray(x)[matrix.argmax(0)]
            is_fed = matrix.any(0).reshape(-1, *[1] * (rows.ndim - 1))
            return jnp.where(is_fed, rows, jnp.zeros_like(rows))

        return jax.tree.map_with_path(pick, {k: v for k, v in node.items() if k != DISPATCH_KEY})

    return jax.tree.map(dispatch, jax.tree.map(split, batch), is_leaf=_dispatches)


def _dispatches(node: Any) -> bool:
    return isinstance(node, Mapping) and DISPATCH_KEY in node


def replicate_to_local_data(tree: Tree) -> Tree:
    """NumPy arrays on every process, all of which must call it. A global array comes back whole;
    the arrays that each process holds alone are joined by row."""

    def gather(x: Any) -> np.ndarray:
        is_global = isinstance(x, jax.Array) and not x.is_fully_addressable
        if jax.process_count() == 1 or (is_global and x.is_fully_replicated):
            return np.asarray(x)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(gather, tree)


def complete_partition_spec_tree(treedef: Any, specs: Tree) -> Tree:
    """Gives each leaf of `treedef` the spec, or None, that stands at or above it in `specs`."""
    whole = jax.tree.unflatten(treedef, range(treedef.num_leaves))

    def expand(path: str, spec: Any, part: Any) -> list[Any]:
        if _is_spec(spec):
            return [spec] * len(jax.tree.leaves(part))
        (ours, our_node), (theirs, their_node) = _children(spec), _children(part)
        if jax.tree_util.treedef_is_leaf(our_node) and our_node.num_leaves:
            raise ValueError(f"specs{path} is {spec!r}, not a PartitionSpec or None.")
        if our_node != their_node:
            raise ValueError(
                f"The specs are not a prefix of the tree. At {path or 'the top'}, the specs have "
                f"{our_node}, but the tree has {their_node}."
            )
        return [
            leaf
            for (key, child), (_, below) in zip(ours, theirs, strict=True)
            for leaf in expand(path + jax.tree_util.keystr(key), child, below)
        ]

    return jax.tree.unflatten(treedef, expand("", specs, whole))


def _is_spec(node: Any) -> bool:
    return node is None or isinstance(node, PartitionSpec)


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
