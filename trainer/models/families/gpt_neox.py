"""GPT-NeoX and Pythia: attention beside the MLP, and RoPE on a part of each head."""

import dataclasses

import fiddle as fdl

from ..config import Architecture
from . import common, standard
from .common import HubConfig, Tensor
from .rope_config import read_partial_rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeoXArchitecture(Architecture):
    """With `parallel_residual`, the MLP reads the block's input."""

    parallel_residual: bool


def _read_config(config: HubConfig) -> Architecture:
    return NeoXArchitecture(
        **standard.read_sizes(config),
        rope=read_partial_rope(config),
        norm_epsilon=config["layer_norm_eps"],
        activation=common.read_activation(config["hidden_act"]),
        biases=(*standard.attention_biases(config), "mlp", "norm"),
        parallel_residual=config["use_parallel_residual"],
    )


def _block(block: fdl.Config, arch: NeoXArchitecture, index: int) -> fdl.Config:
    block.parallel = arch.parallel_residual
    return block


def _tensors(arch: Architecture) -> list[Tensor]:
    fused, bias = ("attention.query", "attention.key", "attention.value"), "qkv" in arch.biases
    layer = [
        *standard.norms(standard.NORMS, bias=True),
        *standard.linear(
            "attention.query_key_value", *fused, bias=bias, interleaved=arch.num_heads
        ),
        *standard.linear("attention.dense", "attention.out", bias=bias),
        *standard.linear("mlp.dense_h_to_4h", "mlp.up", bias=True),
        *standard.linear("mlp.dense_4h_to_h", "mlp.down", bias=True),
    ]
    return [
        Tensor("gpt_neox.embed_in.weight", ("embedding",)),
        *standard.norms({"gpt_neox.final_layer_norm": "final_norm"}, bias=True),
        *common.head_tensors(arch),
        *standard.layer_tensors(arch, "gpt_neox.layers", lambda _: layer),
    ]


FAMILIES = [
    common.Family(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        _read_config,
        _tensors,
        block=_block,
        base_prefix="gpt_neox.",
        buffers=r"\.attention\.(masked_)?bias$|\.rotary_emb\.inv_freq$",
        renamed=(("embed_out.", "lm_head."),),
    )
]
