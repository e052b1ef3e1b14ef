"""OLMo 2, which normalizes the outputs of attention and of the MLP, and not their inputs."""

import functools

import fiddle as fdl
import jax

from ...layers import Norm
from ..config import Architecture
from . import common, standard
from .common import HubConfig
from .rope_config import read_rope

_NORMS = {
    "post_attention_layernorm": "attention_output_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


class NormOverHeads(Norm):
    """Normalizes all the heads of a token together."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)


def _read_config(config: HubConfig) -> Architecture:
    return Architecture(
        **standard.read_fields(config),
        rope=read_rope(config),
        qk_norm=True,
        biases=standard.attention_biases(config),
    )


def _block(block: fdl.Config, arch: Architecture, index: int) -> fdl.Config:
    block.attention_output_norm, block.attention_norm = block.attention_norm, None
    block.mlp_output_norm, block.mlp_norm = block.mlp_norm, None
    for norm in (block.attention.query_norm, block.attention.key_norm):
        fdl.update_callable(norm, NormOverHeads)
    return block


_tensors = functools.partial(standard.dense_tensors, norm_names=_NORMS)
FAMILIES = [common.Family("olmo2", "Olmo2ForCausalLM", _read_config, _tensors, block=_block)]
