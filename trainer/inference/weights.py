"""A decoder's weights, in the form in which the engine holds them."""

import collections
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax.sharding import Mesh

from ..core import trees
from ..core.protocols import Tree
from ..kernels import target, tuning
from ..kernels.quantized import has_quantized, is_quantized
from ..models.decoder import Decoder, SplitParams
from .runner import converter_for, runner_for
from .settings import EngineSettings


def or_the_models(dtype: str, model: Decoder) -> str:
    return model.config.dtype if dtype == "auto" else dtype


def weight_form(model: Decoder, params: Tree, settings: EngineSettings) -> str:
    """What `Decoder.convert` is to make of the weights."""
    config, is_auto = model.config, settings.weight_dtype == "auto"
    if is_auto and has_quantized(params):
        return "auto"
    is_exact = config.dtype == or_the_models(settings.weight_dtype, model) == "float32"
    return "merged" if is_exact and config.precision == "default" else settings.weight_dtype


def for_decoding(
    model: Decoder, params: Tree, mesh: Mesh, settings: EngineSettings, context: int
) -> tuple[Any, SplitParams]:
    """The programs, and the weights that they take. `params` may come from a `Packer`."""
    if isinstance(params, Packed):
        return runner_for(model.for_decoding(context, params.is_merged), mesh), params.weights
    form, packs = weight_form(model, params, settings), tuning.packs_weights(mesh.size)
    runner = runner_for(model.for_decoding(context, form == "merged"), mesh)
    is_plain = form == "merged" and not model.config.lora_rank and settings.weight_dtype == "auto"
    if is_plain and not packs:
        return runner, model.split_params(params)
    convert = runner_for(model, mesh).convert
    return runner, converted(model, params, lambda own, block: convert(own, form, block, packs))


def converted(model: Decoder, params: Tree, convert: Callable[[Tree, Any], Tree]) -> SplitParams:
    """Block by block, so that equal ones share one compiled program."""
    outer, blocks = model.split_params(params)
    own = list(map(convert, blocks, model.config.blocks, strict=True))
    return SplitParams(convert(outer, None), own)


class Packed(struct.PyTreeNode):
    """Weights that are ready for an engine."""

    weights: SplitParams
    is_merged: bool = struct.field(pytree_node=False)


class Packer:
    """Takes weights one by one as they are read, and packs each block once it is whole. So the
    floats are never all held."""

    def __init__(self, model: Decoder, layout: Tree, settings: EngineSettings) -> None:
        config, self._convert = model.config, converter_for(model, target.current())
        self._form = weight_form(model, layout, settings)
        self._blocks = dict(zip(config.block_names, config.blocks, strict=True))
        self._missing = collections.Counter(map(self._part_of, trees.flatten(layout, is_quantized)))
        self._parts: dict[str, Any] = collections.defaultdict(dict)

    def add(self, name: str, weight: Any) -> Any:
        part = self._part_of(name)
        self._parts[part][name.removeprefix(f"{part}.")] = weight
        self._missing[part] -= 1
        if not self._missing[part]:
            inputs = trees.nest(self._parts.pop(part)), self._form, self._blocks.get(part), True
            self._parts[part] = jax.block_until_ready(self._convert(*inputs))

    def result(self) -> Packed:
        weights = SplitParams(self._parts[""], [self._parts.get(name, {}) for name in self._blocks])
        return Packed(weights, self._form == "merged")

    def _part_of(self, name: str) -> str:
        root = name.partition(".")[0]
        return root if root in self._blocks else ""
