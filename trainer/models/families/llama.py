"""Llama, and the families that differ from it in a setting or two: Mistral, Qwen2 and Qwen3."""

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


def _read_config(model_type: str, config: HubConfig) -> Architecture:
    common.require(config, {"partial_rotary_factor": 1.0, "rope_interleaved": False})
    biases: tuple[str, ...] = ("qkv",) if model_type == "qwen2" else ()
    if model_type in ("llama", "qwen3") and config.get("attention_bias"):
        biases += ("qkv", "out")
    if model_type == "llama" and config.get("mlp_bias"):
        biases += ("mlp",)
    return Architecture(
        **{ours: config[theirs] for ours, theirs in _SIZES.items()},
        num_kv_heads=config.get("num_key_value_heads") or 0,
        head_dim=config.get("head_dim") or (128 if model_type == "qwen3" else 0),
        rope=_read_rope(config),
        norm="rms",
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        activation=common.read_activation(config.get("hidden_act", "silu")),
        gated_mlp=True,
        qk_norm=model_type == "qwen3",
        biases=biases,
        tie_embeddings=config.get("tie_word_embeddings", False),
        sliding_window=_read_window(model_type, config),
    )


def _read_window(model_type: str, config: HubConfig) -> int | None:
    window = config.get("sliding_window", 4096)
    if model_type == "mistral":
        return window
    if model_type == "llama" or not config.get("use_sliding_window") or not window:
        return None
    layers = range(config["num_hidden_layers"])
    slides = [index >= config.get("max_window_layers", 28) for index in layers]
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()] or slides
    if any(slides) and not all(slides):
        raise common.unsupported(
            "a sliding window in only some layers, with max_window_layers",
            config.get("max_window_layers"),
        )
    return window if all(slides) else None


def _read_rope(config: HubConfig) -> Rope:
    """Transformers 5 writes `rope_parameters`; earlier versions `rope_theta` and `rope_scaling`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    common.require(rope, {"partial_rotary_factor": 1.0})
    theta = float(rope.get("rope_theta") or config.get("rope_theta", 10_000))
    kind = rope.get("rope_type") or rope.get("type") or "default"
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


def _write_config(model_type: str, shape: Architecture) -> HubConfig:
    config = {
        **{theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()},
        **_write_rope(shape.rope or Rope()),
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "rms_norm_eps": shape.norm_epsilon,
        "hidden_act": common.write_activation(shape.activation),
        "tie_word_embeddings": shape.tie_embeddings,
    }
    if model_type in ("llama", "qwen3"):
        config["attention_bias"] = "qkv" in shape.biases or "out" in shape.biases
    if model_type == "llama":
        config["mlp_bias"] = "mlp" in shape.biases
    else:
        config["sliding_window"] = shape.sliding_window
    if model_type.startswith("qwen"):
        config |= {"use_sliding_window": bool(shape.sliding_window), "max_window_layers": 0}
    return config


def _tensors(shape: Architecture) -> list[Tensor]:
    tensors = [
        Tensor("model.embed_tokens.weight", ("embedding",)),
        Tensor("model.norm.weight", ("final_norm.scale",)),
        *common.head_tensors(shape),
    ]
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    if shape.qk_norm:
        norms |= {
            "self_attn.q_norm": "attention.query_norm",
            "self_attn.k_norm": "attention.key_norm",
        }
    for index in range(shape.num_layers):
        theirs, ours = f"model.layers.{index}", f"layer_{index}"
        tensors += [
            Tensor(f"{theirs}.{a}.weight", (f"{ours}.{b}.scale",)) for a, b in norms.items()
        ]
        for a, b, group in _LINEARS:
            tensors.append(Tensor(f"{theirs}.{a}.weight", (f"{ours}.{b}.kernel",)))
            if group in shape.biases:
                tensors.append(Tensor(f"{theirs}.{a}.bias", (f"{ours}.{b}.bias",)))
    return tensors


LLAMA, MISTRAL, QWEN2, QWEN3 = (
    common.Family(
        name.lower(),
        f"{name}ForCausalLM",
        functools.partial(_read_config, name.lower()),
        functools.partial(_write_config, name.lower()),
        _tensors,
        base_prefix="model.",
        buffers=r"\.rotary_emb\.inv_freq$",
    )
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
)
