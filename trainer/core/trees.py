"""Arrays by dotted name, such as `layer_0.attention.query.kernel`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import traverse_util

from .errors import UserError
from .protocols import Tree


def flatten(tree: Tree, is_leaf: Any = None) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def nest(named: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(dict(named), sep=".")


def fill(tree: Tree, named: Mapping[str, Any]) -> Tree:
    """`tree`, with each leaf that `named` has replaced."""
    leaves = [named.get(name, leaf) for name, leaf in flatten(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def matching(knob: str, pattern: str, names: Iterable[str]) -> list[str]:
    """The names in which the regular expression is found. Matching none is a mistake."""
    names = list(names)
    try:
        found = [name for name in names if re.search(pattern, name)]
    except re.error as error:
        raise UserError(f"{knob}: '{pattern}' is not a regular expression: {error}.") from None
    if not found:
        raise UserError(f"{knob}: '{pattern}' matches no weight. Some are: {', '.join(names[:6])}.")
    return found


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def with_float_dtype(layout: Tree, dtype: str | None) -> Tree:
    """For abstract arrays."""
    return jax.tree.map(
        lambda x: x.update(dtype=dtype) if dtype and x.dtype.kind == "f" else x, layout
    )
