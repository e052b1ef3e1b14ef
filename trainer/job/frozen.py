"""Lays out and makes the quantized forms in which frozen matrices are held."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax

from ..backends.base import shardings_of
from ..core import trees
from ..core.protocols import Tree
from ..kernels.quantized import narrowed


def quantized_shapes(boxed: Tree, forms: Mapping[str, str]) -> Tree:
    """Abstract weights, with those named in `forms` quantized. Each part keeps the axis names."""

    def convert(name: str, leaf: Any) -> Any:
        if name not in forms:
            return leaf
        parts = _shapes_of(leaf.value, forms[name])
        return jax.tree.map(lambda x: nn.Partitioned(x, leaf.names[: x.ndim]), parts)

    named = trees.flatten(boxed, lambda node: isinstance(node, nn.Partitioned))
    return trees.nest({name: convert(name, leaf) for name, leaf in named.items()})


def quantize_into(layout: Tree, matrix: jax.Array, dtype: str) -> Tree:
    """It blocks until done, so that float matrices do not pile up on the device."""
    return jax.block_until_ready(_quantizer(shardings_of(layout))(matrix, dtype))


@functools.cache
def _shapes_of(matrix: jax.ShapeDtypeStruct, dtype: str) -> Tree:
    return jax.eval_shape(functools.partial(narrowed, dtype=dtype), matrix)


@functools.lru_cache(maxsize=32)
def _quantizer(shardings: Tree) -> Any:
    return jax.jit(narrowed, static_argnums=1, out_shardings=shardings)
