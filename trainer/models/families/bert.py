"""BERT, and the sentence encoders that are built on it."""

import fiddle as fdl

from ...layers import PostNormBlock
from ..encoder import Encoder, EncoderArchitecture
from . import common, standard
from .common import HubConfig, Tensor

_WITH_TOKEN_HEAD = {"BertForMaskedLM", "BertForPreTraining"}
_LINEARS = {
    **{f"attention.self.{name}": f"attention.{name}" for name in ("query", "key", "value")},
    "attention.output.dense": "attention.out",
    "intermediate.dense": "mlp.up",
    "output.dense": "mlp.down",
}
_NORMS = {"attention.output.LayerNorm": "attention_norm", "output.LayerNorm": "mlp_norm"}


def _predicts_tokens(config: HubConfig) -> bool:
    return not _WITH_TOKEN_HEAD.isdisjoint(config.get("architectures") or _WITH_TOKEN_HEAD)


def _read_config(config: HubConfig) -> EncoderArchitecture:
    fixed = {"is_decoder": False, "add_cross_attention": False, "tie_word_embeddings": True}
    common.require(config, {**fixed, "position_embedding_type": "absolute"})
    return EncoderArchitecture(
        **standard.read_sizes(config),
        norm_epsilon=config["layer_norm_eps"],
        activation=common.read_activation(config["hidden_act"]),
        biases=("qkv", "out", "mlp", "norm"),
        token_types=config["type_vocab_size"],
        predicts_tokens=_predicts_tokens(config),
    )


def _block(block: fdl.Config, arch: EncoderArchitecture, index: int) -> fdl.Config:
    fdl.update_callable(block, PostNormBlock)
    return block


def _tensors(arch: EncoderArchitecture) -> list[Tensor]:
    layer = standard.norms(_NORMS, bias=True)
    layer += [t for a, b in _LINEARS.items() for t in standard.linear(a, b, bias=True)]
    tables = {"word": "embedding", "position": "positions", "token_type": "token_types"}
    tensors = [
        *(Tensor(f"bert.embeddings.{a}_embeddings.weight", (b,)) for a, b in tables.items()),
        *standard.norms({"bert.embeddings.LayerNorm": "embedding_norm"}, bias=True),
        *standard.layer_tensors(arch, "bert.encoder.layer", lambda index: layer),
    ]
    token_head = [
        *standard.linear("cls.predictions.transform.dense", "output_dense", bias=True),
        *standard.norms({"cls.predictions.transform.LayerNorm": "output_norm"}, bias=True),
        Tensor("cls.predictions.bias", ("output_bias",)),
    ]
    return tensors + token_head * arch.predicts_tokens


def _exported_config(config: HubConfig) -> HubConfig:
    return config | ({"architectures": ["BertForMaskedLM"]} if _predicts_tokens(config) else {})


FAMILIES = [
    common.Family(
        "bert",
        "BertForMaskedLM",
        _read_config,
        _tensors,
        block=_block,
        decoder=Encoder,
        base_prefix="bert.",
        head_prefixes=("cls.", "classifier."),
        buffers=r"\.position_ids$",
        old_endings=((".gamma", ".weight"), (".beta", ".bias")),
        left_out=lambda config: (
            ("cls.seq_relationship.",) if _predicts_tokens(config) else ("cls.",)
        ),
        exported_config=_exported_config,
        copies=(
            ("cls.predictions.decoder.weight", "embedding"),
            ("cls.predictions.decoder.bias", "output_bias"),
        ),
        classifier=(
            Tensor("classifier.weight", ("head",)),
            Tensor("classifier.bias", ("head_bias",)),
        ),
        pooler=tuple(standard.linear("bert.pooler.dense", "pooler", bias=True)),
    )
]
