"""A decoder's weights, in the form in which the engine holds them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from ..core import trees
from ..core.protocols import Tree
from ..kernels import tuning
from ..kernels.cpu.packed import has_packed
from ..kernels.quantized import has_quantized
from ..models.decoder import Decoder, SplitParams
from .runner import runner_for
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
    """The programs, and the weights that they take."""
    form, packs = weight_form(model, params, settings), tuning.packs_weights(mesh.size)
    runner = runner_for(model.for_decoding(context, form == "merged"), mesh)
    is_plain = form == "merged" and not model.config.lora_rank and settings.weight_dtype == "auto"
    if has_packed(params) or (is_plain and not packs):
        return runner, model.split_params(params)
    convert = runner_for(model, mesh).convert
    return runner, converted(model, params, lambda own, block: convert(own, form, block, packs))


def converted(model: Decoder, params: Tree, convert: Callable[[Tree, Any], Tree]) -> SplitParams:
    """Block by block, so that equal ones share one compiled program."""
    outer, blocks = model.split_params(params)
    own = list(map(convert, blocks, model.config.blocks, strict=True))
    return SplitParams(convert(outer, None), own)


def packer(model: Any, layout: Tree, settings: EngineSettings, devices: int) -> Any:
    """A function that packs a named weight as it is read, so that the floats are never all held.
    None where weights are not packed, or not one by one."""
    if not (isinstance(model, Decoder) and tuning.packs_weights(devices)):
        return None
    config, form = model.config, weight_form(model, layout, settings)
    if (
        has_quantized(layout)
        or config.precision != "default"
        or (form == "merged" and config.lora_rank)
    ):
        return None
    blocks, matrices = (
        dict(zip(config.block_names, config.blocks, strict=True)),
        model.matrix_names(),
    )
    convert = jax.jit(model.convert, static_argnums=(1, 2, 3))

    def pack(name: str, array: jax.Array) -> Any:
        if name not in matrices:
            return array
        root, _, rest = name.partition(".")
        # It waits, so that the floats do not pile up.
        tree = jax.block_until_ready(
            convert(trees.nest({rest or root: array}), form, blocks.get(root), True)
        )
        for key in (rest or root).split("."):
            tree = tree[key]
        return tree

    return pack
