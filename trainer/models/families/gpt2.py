"""GPT-2."""

from ..config import Architecture
from . import common
from .common import HubConfig, Tensor


def _read_config(config: HubConfig) -> Architecture:
    fixed = {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    common.require(config, {**fixed, "scale_attn_weights": True})
    return Architecture(
        vocab_size=config["vocab_size"],
        context=config["n_positions"],
        num_layers=config["n_layer"],
        num_heads=config["n_head"],
        model_dim=config["n_embd"],
        mlp_dim=config["n_inner"] or 0,
        norm_epsilon=config["layer_norm_epsilon"],
        activation=common.read_activation(config["activation_function"]),
        biases=("qkv", "out", "mlp", "norm"),
        tie_embeddings=config["tie_word_embeddings"],
    )


def _write_config(arch: Architecture) -> HubConfig:
    return {
        "vocab_size": arch.vocab_size,
        "n_positions": arch.context,
        "n_layer": arch.num_layers,
        "n_head": arch.num_heads,
        "n_embd": arch.model_dim,
        "n_inner": arch.mlp_dim,
        "layer_norm_epsilon": arch.norm_epsilon,
        "activation_function": common.write_activation(arch.activation),
        "tie_word_embeddings": arch.tie_embeddings,
    }


def _tensors(arch: Architecture) -> list[Tensor]:
    tensors = [
        Tensor("transformer.wte.weight", ("embedding",)),
        Tensor("transformer.wpe.weight", ("positions",)),
        *common.head_tensors(arch),
    ]

    def add(theirs: str, ours: list[str], weight: str) -> None:
        for their_part, our_part in (("weight", weight), ("bias", "bias")):
            weights = tuple(f"{module}.{our_part}" for module in ours)
            name = f"transformer.{theirs}.{their_part}"
            tensors.append(Tensor(name, weights, transposed=our_part == "kernel"))

    add("ln_f", ["final_norm"], "scale")
    for index in range(arch.num_layers):
        theirs, ours = f"h.{index}", f"layer_{index}"
        fused = [f"{ours}.attention.{part}" for part in ("query", "key", "value")]
        add(f"{theirs}.ln_1", [f"{ours}.attention_norm"], "scale")
        add(f"{theirs}.attn.c_attn", fused, "kernel")
        add(f"{theirs}.attn.c_proj", [f"{ours}.attention.out"], "kernel")
        add(f"{theirs}.ln_2", [f"{ours}.mlp_norm"], "scale")
        add(f"{theirs}.mlp.c_fc", [f"{ours}.mlp.up"], "kernel")
        add(f"{theirs}.mlp.c_proj", [f"{ours}.mlp.down"], "kernel")
    return tensors


FAMILIES = [
    common.Family(
        "gpt2",
        "GPT2LMHeadModel",
        _read_config,
        _tensors,
        _write_config,
        base_prefix="transformer.",
        buffers=r"\.attn\.(masked_)?bias$",
    )
]
