"""Gemma 2 and Gemma 3: norms on both sides of each layer, and local layers between global ones."""

import dataclasses
import functools
from typing import Any

import fiddle as fdl

from ...layers.rope import Rope
from ..config import Architecture, norm_config
from . import common, standard
from .common import HubConfig
from .rope_config import read_rope

_NORMS = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
_VISION = ("model.vision_tower.", "model.multi_modal_projector.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaArchitecture(Architecture):
    """`rope` is that of the global layers."""

    local_rope: Rope
    attention_scale: float
    attention_softcap: float | None


def _read(config: HubConfig, **fields: Any) -> Architecture:
    common.require(config, {"use_bidirectional_attention": False})
    return GemmaArchitecture(
        **standard.read_fields(config, "hidden_activation"),
        **standard.read_windows(config),
        **fields,
        norm_scale_offset=1.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        biases=standard.attention_biases(config),
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        attention_softcap=config["attn_logit_softcapping"],
        logit_softcap=config["final_logit_softcapping"],
    )


def _read_gemma2(config: HubConfig) -> Architecture:
    return _read(config, rope=read_rope(config), local_rope=read_rope(config))


def _read_gemma3(config: HubConfig) -> Architecture:
    common.require(config, {"attn_logit_softcapping": None})  # Transformers would ignore it.
    local, whole = (
        read_rope(config, None, config["rope_parameters"][k]) for k in standard.LAYER_TYPES
    )
    return _read(config, rope=whole, local_rope=local, qk_norm=True)


def _read_multimodal(config: HubConfig) -> Architecture:
    text = _text_config(config)
    common.require(text, {"final_logit_softcapping": None})  # Transformers would ignore it.
    return _read_gemma3(text)


def _text_config(config: HubConfig) -> HubConfig:
    shared = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    names = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return (config.get("text_config") or {}) | outer | names


def _block(block: fdl.Config, arch: GemmaArchitecture, index: int) -> fdl.Config:
    block.attention_output_norm, block.mlp_output_norm = norm_config(arch), norm_config(arch)
    attention = block.attention
    attention.scale, attention.softcap = arch.attention_scale, arch.attention_softcap
    if attention.window:
        attention.rope = arch.local_rope
    if arch.qk_norm:
        attention.query_norm, attention.key_norm = norm_config(arch), norm_config(arch)
    return block


_tensors = functools.partial(standard.dense_tensors, norm_names=_NORMS)
FAMILIES = [
    common.Family("gemma2", "Gemma2ForCausalLM", _read_gemma2, _tensors, block=_block),
    common.Family("gemma3_text", "Gemma3ForCausalLM", _read_gemma3, _tensors, block=_block),
    common.Family(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _read_multimodal,
        _tensors,
        block=_block,
        renamed=(
            ("language_model.", ""),
            ("model.language_model.model.", "model."),
            ("model.language_model.", "model."),
        ),
        left_out=lambda config: _VISION,
        exported_config=_text_config,
    ),
]
