"""Llama, and the families that differ from it in a setting or two: Mistral, Qwen2 and Qwen3, and
their mixtures of experts, Mixtral and Qwen3-MoE."""

import dataclasses
import functools

from ...layers.rope import Rope
from ..config import Architecture
from . import common
from .common import HubConfig, Tensor

_SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "model_dim": "hidden_size",
    "mlp_dim": "intermediate_size",
}
_LINEARS = (
    ("self_attn.q_proj", "attention.query", "qkv"),
    ("self_attn.k_proj", "attention.key", "qkv"),
    ("self_attn.v_proj", "attention.value", "qkv"),
    ("self_attn.o_proj", "attention.out", "out"),
    ("mlp.gate_proj", "mlp.gate", "mlp"),
    ("mlp.up_proj", "mlp.up", "mlp"),
    ("mlp.down_proj", "mlp.down", "mlp"),
)


# A family's block of experts, and its names for gate, up and down.
_MIXTURES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}
_WITH_ATTENTION_BIAS = ("llama", "qwen3", "qwen3_moe")


def _read_config(model_type: str, config: HubConfig) -> Architecture:
    common.require(config, {"partial_rotary_factor": 1.0, "rope_interleaved": False})
    biases: tuple[str, ...] = ("qkv",) if model_type == "qwen2" else ()
    if model_type in _WITH_ATTENTION_BIAS and config.get("attention_bias"):
        biases += ("qkv", "out")
    if model_type == "llama" and config.get("mlp_bias"):
        biases += ("mlp",)
    arch = Architecture(
        **{ours: config[theirs] for ours, theirs in _SIZES.items()},
        num_kv_heads=config["num_key_value_heads"] or 0,
        head_dim=config.get("head_dim") or 0,
        rope=_read_rope(config["rope_parameters"]),
        norm="rms",
        norm_epsilon=config["rms_norm_eps"],
        activation=common.read_activation(config["hidden_act"]),
        gated_mlp=True,
        qk_norm=model_type.startswith("qwen3"),
        biases=biases,
        tie_embeddings=config["tie_word_embeddings"],
        sliding_window=_read_window(model_type, config),
    )
    if model_type not in _MIXTURES:
        return arch
    common.require(config, {"decoder_sparse_step": 1, "mlp_only_layers": []})
    is_mixtral = model_type == "mixtral"
    return dataclasses.replace(
        arch,
        num_experts=config["num_local_experts"],
        experts_per_token=config["num_experts_per_tok"],
        normalize_gates=is_mixtral or config["norm_topk_prob"],
        mlp_dim=arch.mlp_dim if is_mixtral else config["moe_intermediate_size"],
    )


def _read_window(model_type: str, config: HubConfig) -> int | None:
    if model_type == "llama":
        return None
    kinds = set(config.get("layer_types") or ()) if model_type not in _MIXTURES else set()
    if len(kinds) > 1 and config["sliding_window"]:
        raise common.unsupported("layer_types", "a sliding window in only some layers")
    return None if kinds == {"full_attention"} else config["sliding_window"]


def _read_rope(rope: HubConfig) -> Rope:
    common.require(rope, {"partial_rotary_factor": 1.0})
    theta, kind = float(rope["rope_theta"]), rope["rope_type"]
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, rope["factor"])
    if kind == "llama3":
        original = rope["original_max_position_embeddings"]
        return Rope(
            theta, rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"]
        )
    raise common.unsupported("the RoPE scaling", kind)


def _write_rope(rope: Rope) -> HubConfig:
    """Both schemas, since a reader of either ignores the other without a word."""
    scaling: HubConfig = {"rope_type": "linear", "factor": rope.factor} if rope.factor != 1 else {}
    if rope.original_context:
        scaling = {
            "rope_type": "llama3",
            "factor": rope.factor,
            "original_max_position_embeddings": rope.original_context,
            "low_freq_factor": rope.low_freq_factor,
            "high_freq_factor": rope.high_freq_factor,
        }
    parameters = {"rope_type": "default", **scaling, "rope_theta": rope.theta}
    older = {"rope_theta": rope.theta, **({"rope_scaling": parameters} if scaling else {})}
    return {**older, "rope_parameters": parameters}


def _write_config(model_type: str, arch: Architecture) -> HubConfig:
    config = {
        **{theirs: getattr(arch, ours) for ours, theirs in _SIZES.items()},
        **_write_rope(arch.rope or Rope()),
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
    if model_type.startswith("qwen"):
        config |= {"use_sliding_window": bool(arch.sliding_window), "max_window_layers": 0}
    if model_type in _MIXTURES:
        config["num_local_experts"] = arch.num_experts or arch.experts_per_token
        config["num_experts_per_tok"] = arch.experts_per_token
    if model_type == "qwen3_moe":
        config["num_experts"] = config["num_local_experts"]
        config |= {"moe_intermediate_size": arch.mlp_dim, "norm_topk_prob": arch.normalize_gates}
    return config


def _tensors(model_type: str, arch: Architecture) -> list[Tensor]:
    tensors = [
        Tensor("model.embed_tokens.weight", ("embedding",)),
        Tensor("model.norm.weight", ("final_norm.scale",)),
        *common.head_tensors(arch),
    ]
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    if arch.qk_norm:
        norms |= {
            "self_attn.q_norm": "attention.query_norm",
            "self_attn.k_norm": "attention.key_norm",
        }
    for index in range(arch.num_layers):
        theirs, ours = f"model.layers.{index}", f"layer_{index}"
        tensors += [
            Tensor(f"{theirs}.{a}.weight", (f"{ours}.{b}.scale",)) for a, b in norms.items()
        ]
        if arch.num_experts:
            block, *parts = _MIXTURES[model_type]
            tensors.append(Tensor(f"{theirs}.{block}.gate.weight", (f"{ours}.mlp.router",)))
            for a, b in zip(parts, ("gate", "up", "down"), strict=True):
                name = f"{theirs}.{block}.experts.{{}}.{a}.weight"
                tensors.append(Tensor(name, (f"{ours}.mlp.{b}_kernel",), experts=arch.num_experts))
        for a, b, group in _LINEARS:
            if group == "mlp" and arch.num_experts:
                continue
            tensors.append(Tensor(f"{theirs}.{a}.weight", (f"{ours}.{b}.kernel",)))
            if group in arch.biases:
                tensors.append(Tensor(f"{theirs}.{a}.bias", (f"{ours}.{b}.bias",)))
    return tensors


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
