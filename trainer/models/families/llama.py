"""Llama, and the families that differ from it in a setting or two: Mistral, Qwen2 and Qwen3, and
their mixtures of experts, Mixtral and Qwen3-MoE."""

import dataclasses
import functools

from ...layers.rope import Rope
from ..config import Architecture
from . import common, standard
from .common import HubConfig, Tensor
from .rope_config import read_rope, write_rope

# A family's block of experts, and its names for an expert's matrices.
_MIXTURES = {
    "mixtral": ("block_sparse_moe", {"w1": "gate", "w3": "up", "w2": "down"}),
    "qwen3_moe": ("mlp", standard.MLP),
}
_WITH_ATTENTION_BIAS = ("llama", "qwen3", "qwen3_moe")


def _read_config(model_type: str, config: HubConfig) -> Architecture:
    common.require(config, {"partial_rotary_factor": 1.0, "rope_interleaved": False})
    biases: tuple[str, ...] = ("qkv",) if model_type == "qwen2" else ()
    if model_type in _WITH_ATTENTION_BIAS:
        biases += standard.attention_biases(config)
    if model_type == "llama" and config.get("mlp_bias"):
        biases += ("mlp",)
    arch = Architecture(
        **standard.read_fields(config),
        rope=read_rope(config),
        qk_norm=model_type.startswith("qwen3"),
        biases=biases,
    )
    if model_type == "llama":
        return arch
    if model_type not in _MIXTURES:
        return dataclasses.replace(arch, **standard.read_windows(config))
    common.require(config, {"decoder_sparse_step": 1, "mlp_only_layers": []})
    is_mixtral = model_type == "mixtral"
    return dataclasses.replace(
        arch,
        sliding_window=config["sliding_window"],
        num_experts=config["num_local_experts"],
        experts_per_token=config["num_experts_per_tok"],
        normalize_gates=is_mixtral or config["norm_topk_prob"],
        mlp_dim=arch.mlp_dim if is_mixtral else config["moe_intermediate_size"],
    )


def _write_config(model_type: str, arch: Architecture) -> HubConfig:
    config = {
        **{theirs: getattr(arch, ours) for ours, theirs in standard.SIZES.items()},
        **write_rope(arch.rope or Rope()),
        "num_key_value_heads": arch.num_kv_heads,
        "head_dim": arch.head_dim,
        "rms_norm_eps": arch.norm_epsilon,
        "hidden_act": common.write_activation(arch.activation),
        "tie_word_embeddings": arch.tie_embeddings,
    }
    if model_type in _WITH_ATTENTION_BIAS:
        config["attention_bias"] = "qkv" in arch.biases or "out" in arch.biases
    if model_type == "llama":
        config["mlp_bias"] = "mlp" in arch.biases
    else:
        config["sliding_window"] = arch.sliding_window
    if arch.global_layers:
        layers = range(arch.num_layers)
        config["layer_types"] = [standard.LAYER_TYPES[n in arch.global_layers] for n in layers]
    if model_type.startswith("qwen"):
        config["use_sliding_window"] = bool(arch.sliding_window)
        config["max_window_layers"] = len(arch.global_layers)
    if model_type in _MIXTURES:
        config["num_local_experts"] = arch.num_experts or arch.experts_per_token
        config["num_experts_per_tok"] = arch.experts_per_token
    if model_type == "qwen3_moe":
        config["num_experts"] = config["num_local_experts"]
        config |= {"moe_intermediate_size": arch.mlp_dim, "norm_topk_prob": arch.normalize_gates}
    return config


def _tensors(model_type: str, arch: Architecture) -> list[Tensor]:
    if model_type not in _MIXTURES:
        return standard.dense_tensors(arch)
    layer = standard.norms(standard.NORMS) + standard.attention(arch)
    layer += standard.experts(arch, *_MIXTURES[model_type])
    return standard.model_tensors(arch, lambda _: layer)


FAMILIES = [
    common.Family(
        model_type,
        f"{model_type.title().replace('_', '')}ForCausalLM",
        functools.partial(_read_config, model_type),
        functools.partial(_tensors, model_type),
        functools.partial(_write_config, model_type),
    )
    for model_type in ("llama", "mistral", "qwen2", "qwen3", *_MIXTURES)
]
