"""DeepSeek-V3 and R1: latent attention, and after some dense layers, experts in groups."""

import dataclasses
from typing import ClassVar

import fiddle as fdl
import jax
import jax.numpy as jnp

from ...core.errors import UserError
from ...layers import LatentAttention, Mlp, MoE, Norm, weight
from ...layers.moe import top_one_hot
from ..config import Architecture
from . import common, standard
from .common import HubConfig, Tensor
from .rope_config import read_rope, yarn_amplitude

_LATENT_EPSILON = 1e-6  # Whatever `rms_norm_eps` is.
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers")
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSeekArchitecture(Architecture):
    """`head_dim` is the size of a whole key, and `mlp_dim` that of an expert."""

    query_rank: int | None
    key_value_rank: int
    value_dim: int
    rope_interleaved: bool
    attention_scale: float
    dense_layers: int
    dense_dim: int
    shared_dim: int
    num_groups: int
    groups_per_token: int
    gate_scale: float

    def attention_weights(self) -> int:
        assert self.rope and self.rope.rotary_dim
        heads, width, shared = self.num_heads, self.model_dim, self.rope.rotary_dim
        queries = heads * self.head_dim
        count = self.query_rank * (width + queries) if self.query_rank else width * queries
        count += self.key_value_rank * (width + heads * (self.head_dim - shared + self.value_dim))
        return count + width * (shared + heads * self.value_dim)

    def mlp_weights(self, index: int) -> int:
        if index < self.dense_layers:
            return 3 * self.model_dim * self.dense_dim
        return super().mlp_weights(index) + 3 * self.model_dim * self.shared_dim


class GroupedMoE(MoE):
    """Scores each expert with a sigmoid. A token takes its best groups, by their two best experts,
    and then the best experts in those. A bias steers the choice alone, and is not trained."""

    num_groups: int = 1
    groups_per_token: int = 1
    gate_scale: float = 1.0
    frozen_weights: ClassVar = ("choice_bias",)

    def route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(logits)
        biased = scores + weight(self, "choice_bias", (self.num_experts,))
        groups = biased.reshape(*biased.shape[:-1], self.num_groups, -1)
        best_two = jnp.where(top_one_hot(groups, 2).any(-2), groups, 0).sum(-1)
        is_open = top_one_hot(best_two, self.groups_per_token).any(-2)[..., None]
        allowed = jnp.where(is_open, groups, -jnp.inf).reshape(scores.shape)
        chosen = top_one_hot(allowed, self.experts_per_token)
        probs = scores / (scores.sum(-1, keepdims=True) + 1e-20)
        return probs, chosen, self.gate_scale * self.gates(scores, chosen)


def _read_config(config: HubConfig) -> Architecture:
    common.require(config, _FIXED | {"num_key_value_heads": config["num_attention_heads"]})
    common.require(config["rope_parameters"], {"partial_rotary_factor": 1.0})
    _check_groups(config)
    rope = read_rope(config, config["qk_rope_head_dim"])
    head_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    sharpening = yarn_amplitude(rope.factor, config["rope_parameters"].get("mscale_all_dim") or 0)
    sizes = {"head_dim": head_dim, "mlp_dim": config["moe_intermediate_size"]}
    return DeepSeekArchitecture(
        **standard.read_fields(config) | sizes,
        rope=rope,
        biases=standard.attention_biases(config),
        query_rank=config["q_lora_rank"],
        key_value_rank=config["kv_lora_rank"],
        value_dim=config["v_head_dim"],
        rope_interleaved=bool(config["rope_interleave"]),
        attention_scale=sharpening**2 * head_dim**-0.5,
        dense_layers=config["first_k_dense_replace"] or 0,
        dense_dim=config["intermediate_size"],
        shared_dim=config["n_shared_experts"] * config["moe_intermediate_size"],
        num_experts=config["n_routed_experts"],
        experts_per_token=config["num_experts_per_tok"],
        normalize_gates=bool(config["norm_topk_prob"]),
        num_groups=config["n_group"],
        groups_per_token=config["topk_group"],
        gate_scale=config["routed_scaling_factor"],
    )


def _check_groups(config: HubConfig) -> None:
    keys = "n_routed_experts", "n_group", "topk_group", "num_experts_per_tok"
    experts, groups, taken, wanted = (config[key] or 0 for key in keys)
    size, rest = divmod(experts, groups or 1)
    if rest or size < 2 or not 0 < taken <= groups or not 0 < wanted <= taken * size:
        told = ", ".join(f"{key}={config[key]}" for key in keys)
        raise UserError(f"config.json has {told}, which do not make equal groups to choose from.")
    if not config["n_shared_experts"]:
        raise common.unsupported("n_shared_experts", config["n_shared_experts"])


def _block(block: fdl.Config, arch: DeepSeekArchitecture, index: int) -> fdl.Config:
    def mlp(size: int) -> fdl.Config:
        return fdl.Config(Mlp, hidden_dim=size, activation=arch.activation, gated=True)

    fdl.update_callable(block.attention, LatentAttention)
    fdl.assign(
        block.attention,
        **{name: getattr(arch, name) for name in ("query_rank", "key_value_rank", "value_dim")},
        interleaved=arch.rope_interleaved,
        scale=arch.attention_scale,
        query_norm=fdl.Config(Norm, epsilon=_LATENT_EPSILON) if arch.query_rank else None,
        key_norm=fdl.Config(Norm, epsilon=_LATENT_EPSILON),
    )
    if index < arch.dense_layers:
        block.mlp = mlp(arch.dense_dim)
        return block
    fdl.update_callable(block.mlp, GroupedMoE)
    routing = {
        name: getattr(arch, name) for name in ("num_groups", "groups_per_token", "gate_scale")
    }
    fdl.assign(block.mlp, **routing, shared=mlp(arch.shared_dim))
    return block


def _tensors(arch: Architecture) -> list[Tensor]:
    assert isinstance(arch, DeepSeekArchitecture)
    bias = "qkv" in arch.biases
    every = [
        *standard.norms(standard.NORMS | {"self_attn.kv_a_layernorm": "attention.key_norm"}),
        *standard.linear("self_attn.kv_a_proj_with_mqa", "attention.key_value_down", bias=bias),
        *standard.linear("self_attn.kv_b_proj", "attention.key_value_up"),
        *standard.linear("self_attn.o_proj", "attention.out", bias=bias),
    ]
    if arch.query_rank:
        every += standard.linear("self_attn.q_a_proj", "attention.query_down", bias=bias)
        every += standard.norms({"self_attn.q_a_layernorm": "attention.query_norm"})
        every += standard.linear("self_attn.q_b_proj", "attention.query_up")
    else:
        every += standard.linear("self_attn.q_proj", "attention.query")
    dense = every + standard.mlp(arch)
    sparse = every + standard.experts(arch) + standard.mlp(arch, "mlp.shared_experts", "mlp.shared")
    sparse.append(Tensor("mlp.gate.e_score_correction_bias", ("mlp.choice_bias",)))
    return standard.model_tensors(
        arch, lambda index: dense if index < arch.dense_layers else sparse
    )


def _prediction_layers(config: HubConfig) -> tuple[str, ...]:
    """They follow the model's own, and predict the tokens after the next."""
    count = next((config[key] for key in _PREDICTION_LAYERS if key in config), 0) or 0
    return tuple(f"model.layers.{config['num_hidden_layers'] + n}." for n in range(count))


FAMILIES = [
    common.Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _read_config,
        _tensors,
        block=_block,
        left_out=_prediction_layers,
        exported_config=lambda config: config | dict.fromkeys(_PREDICTION_LAYERS, 0),
    )
]
