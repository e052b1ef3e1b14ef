"""The config keys and tensor names that Llama brought, and most later families kept."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...core.errors import UserError
from ..config import Architecture
from . import common
from .common import HubConfig, Tensor

SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "model_dim": "hidden_size",
    "mlp_dim": "intermediate_size",
}
NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
QK_NORMS = {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"}
MLP = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
LAYER_TYPES = LOCAL, GLOBAL = "sliding_attention", "full_attention"
_ATTENTION = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}


def read_sizes(config: HubConfig) -> dict[str, Any]:
    sizes = {ours: config[theirs] for ours, theirs in SIZES.items()}
    return sizes | {"tie_embeddings": config["tie_word_embeddings"]}


def read_fields(config: HubConfig, activation_key: str = "hidden_act") -> dict[str, Any]:
    """Those of an `Architecture` with RMSNorm and gated MLPs, but for RoPE, biases and windows."""
    return read_sizes(config) | {
        "num_kv_heads": config["num_key_value_heads"] or 0,
        "head_dim": config.get("head_dim") or 0,
        "norm": "rms",
        "norm_epsilon": config["rms_norm_eps"],
        "activation": common.read_activation(config[activation_key]),
        "gated_mlp": True,
    }


def attention_biases(config: HubConfig) -> tuple[str, ...]:
    return ("qkv", "out") if config.get("attention_bias") else ()


def read_windows(config: HubConfig) -> dict[str, Any]:
    """`sliding_window` and `global_layers`, for a family that follows `layer_types`."""
    count = config["num_hidden_layers"]
    kinds = config.get("layer_types") or [LOCAL] * count
    if unknown := set(kinds) - set(LAYER_TYPES):
        raise common.unsupported("layer_types", min(unknown))
    if len(kinds) != count:
        raise UserError(f"config.json has {len(kinds)} layer_types for {count} layers.")
    if not (config["sliding_window"] and LOCAL in kinds):
        return {}
    layers = tuple(index for index, kind in enumerate(kinds) if kind == GLOBAL)
    return {"sliding_window": config["sliding_window"], "global_layers": layers}


def model_tensors(arch: Architecture, of_layer: Callable[[int], Iterable[Tensor]]) -> list[Tensor]:
    """All of a model's. `of_layer(index)` gives one layer's, with names that start inside it."""
    return [
        Tensor("model.embed_tokens.weight", ("embedding",)),
        Tensor("model.norm.weight", ("final_norm.scale",)),
        *common.head_tensors(arch),
        *layer_tensors(arch, "model.layers", of_layer),
    ]


def layer_tensors(
    arch: Architecture, prefix: str, of_layer: Callable[[int], Iterable[Tensor]]
) -> list[Tensor]:
    return [
        tensor._replace(
            name=f"{prefix}.{index}.{tensor.name}",
            weights=tuple(f"layer_{index}.{name}" for name in tensor.weights),
        )
        for index in range(arch.num_layers)
        for tensor in of_layer(index)
    ]


def norms(names: Mapping[str, str], bias: bool = False) -> list[Tensor]:
    parts = {"weight": "scale"} | ({"bias": "bias"} if bias else {})
    return [
        Tensor(f"{theirs}.{a}", (f"{ours}.{b}",))
        for theirs, ours in names.items()
        for a, b in parts.items()
    ]


def linear(theirs: str, *ours: str, bias: bool = False, interleaved: int = 1) -> list[Tensor]:
    """A linear layer that stands for one or more of ours."""
    parts = {"weight": "kernel"} | ({"bias": "bias"} if bias else {})
    return [
        Tensor(f"{theirs}.{a}", tuple(f"{name}.{b}" for name in ours), interleaved=interleaved)
        for a, b in parts.items()
    ]


def attention(arch: Architecture) -> list[Tensor]:
    tensors = norms(QK_NORMS) if arch.qk_norm else []
    for theirs, ours in _ATTENTION.items():
        bias = ("out" if ours == "out" else "qkv") in arch.biases
        tensors += linear(f"self_attn.{theirs}", f"attention.{ours}", bias=bias)
    return tensors


def mlp(arch: Architecture, theirs: str = "mlp", ours: str = "mlp") -> list[Tensor]:
    bias = "mlp" in arch.biases
    return [t for a, b in MLP.items() for t in linear(f"{theirs}.{a}", f"{ours}.{b}", bias=bias)]


def experts(
    arch: Architecture, theirs: str = "mlp", names: Mapping[str, str] = MLP
) -> list[Tensor]:
    """The router, and experts that each have tensors of their own."""
    return [Tensor(f"{theirs}.gate.weight", ("mlp.router",))] + [
        Tensor(f"{theirs}.experts.{{}}.{a}.weight", (f"mlp.{b}_kernel",), experts=arch.num_experts)
        for a, b in names.items()
    ]


def dense_tensors(arch: Architecture, norm_names: Mapping[str, str] = NORMS) -> list[Tensor]:
    """All those of a model without experts."""
    return model_tensors(arch, lambda _: [*norms(norm_names), *attention(arch), *mlp(arch)])
