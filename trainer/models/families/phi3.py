"""Phi-3, Phi-3.5 and Phi-4: Llama's blocks with fused matrices, and LongRoPE."""

from ..config import Architecture
from . import common, standard
from .common import HubConfig, Tensor
from .rope_config import read_partial_rope


def _read_config(config: HubConfig) -> Architecture:
    return Architecture(
        **standard.read_fields(config),
        rope=read_partial_rope(config),
        sliding_window=config["sliding_window"],
    )


def _tensors(arch: Architecture) -> list[Tensor]:
    layer = [
        *standard.norms(standard.NORMS),
        *standard.linear(
            "self_attn.qkv_proj", "attention.query", "attention.key", "attention.value"
        ),
        *standard.linear("self_attn.o_proj", "attention.out"),
        *standard.linear("mlp.gate_up_proj", "mlp.gate", "mlp.up"),
        *standard.linear("mlp.down_proj", "mlp.down"),
    ]
    return standard.model_tensors(arch, lambda _: layer)


FAMILIES = [common.Family("phi3", "Phi3ForCausalLM", _read_config, _tensors)]
