"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses

import fiddle as fdl
import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers import MoE
from ..config import Architecture
from . import common, standard
from .common import HubConfig, Tensor
from .rope_config import read_rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssArchitecture(Architecture):
    """With the settings of its experts' activation."""

    swiglu_alpha: float
    swiglu_limit: float


class ClampedMoE(MoE):
    """Its experts clamp both projections, and add one to the second."""

    alpha: float = 1.702
    limit: float = 7.0

    @nn.nowrap
    def activate(self, *projections: jax.Array) -> jax.Array:
        gate, up = projections
        gate = jnp.minimum(gate, self.limit)
        return (
            gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)
        )


def _read_config(config: HubConfig) -> Architecture:
    common.require(config, {"hidden_act": "silu"})
    return GptOssArchitecture(
        **standard.read_fields(config),
        **standard.read_windows(config),
        rope=read_rope(config),
        biases=standard.attention_biases(config),
        num_experts=config["num_local_experts"],
        experts_per_token=config["num_experts_per_tok"],
        swiglu_alpha=config["swiglu_alpha"],
        swiglu_limit=config["swiglu_limit"],
    )


def _block(block: fdl.Config, arch: GptOssArchitecture, index: int) -> fdl.Config:
    block.attention.use_sinks = True
    fdl.update_callable(block.mlp, ClampedMoE)
    fdl.assign(block.mlp, use_bias=True, alpha=arch.swiglu_alpha, limit=arch.swiglu_limit)
    return block


def _tensors(arch: Architecture) -> list[Tensor]:
    layer = [
        *standard.norms(standard.NORMS),
        *standard.attention(arch),
        Tensor("self_attn.sinks", ("attention.sinks",)),
        Tensor("mlp.router.weight", ("mlp.router",)),
        Tensor("mlp.router.bias", ("mlp.router_bias",)),
    ]
    for theirs, parts, runs in (("gate_up", ("gate", "up"), arch.mlp_dim), ("down", ("down",), 1)):
        for ending, kind in (("", "kernel"), ("_bias", "bias")):
            name, ours = f"mlp.experts.{theirs}_proj{ending}", (f"mlp.{x}_{kind}" for x in parts)
            layer.append(Tensor(name, tuple(ours), not ending, stacked=True, interleaved=runs))
    return standard.model_tensors(arch, lambda _: layer)


FAMILIES = [common.Family("gpt_oss", "GptOssForCausalLM", _read_config, _tensors, block=_block)]
