"""SmolLM3: Llama, with some layers that have no positions."""

import dataclasses

import fiddle as fdl

from ...core.errors import UserError
from ..config import Architecture
from . import common, standard
from .common import HubConfig
from .rope_config import read_rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3Architecture(Architecture):
    """With the indices of the layers that have no RoPE."""

    layers_without_rope: tuple[int, ...]


def _read_config(config: HubConfig) -> Architecture:
    has_rope, count = config["no_rope_layers"], config["num_hidden_layers"]  # 1 means RoPE.
    if len(has_rope) < count:
        raise UserError(f"config.json has {len(has_rope)} no_rope_layers for {count} layers.")
    return SmolLM3Architecture(
        **standard.read_fields(config),
        **standard.read_windows(config),
        rope=read_rope(config),
        biases=standard.attention_biases(config) + ("mlp",) * config["mlp_bias"],
        layers_without_rope=tuple(index for index in range(count) if not has_rope[index]),
    )


def _block(block: fdl.Config, arch: SmolLM3Architecture, index: int) -> fdl.Config:
    if index in arch.layers_without_rope:
        block.attention.rope = None
    return block


FAMILIES = [
    common.Family(
        "smollm3", "SmolLM3ForCausalLM", _read_config, standard.dense_tensors, block=_block
    )
]
