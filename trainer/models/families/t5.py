"""T5, with its later forms T5 1.1 and Flan-T5."""

from collections.abc import Callable, Collection, Iterator

import fiddle as fdl

from ...layers import CrossAttention, CrossBlock
from ..config import norm_config
from ..encoder_decoder import EncoderDecoder, EncoderDecoderArchitecture
from . import common, standard
from .common import HubConfig, Tensor

_CONTEXT = 1024  # Relative positions set no limit. This is what seq_len and decoding start from.
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "out"}


def _complete_config(config: HubConfig, tensor_names: Callable[[], Collection[str]]) -> HubConfig:
    """Transformers 5 says of every T5 that it is tied. The head's tensor shows if it is not."""
    is_unclear = config.get("scale_decoder_outputs") is False and config.get("tie_word_embeddings")
    if is_unclear and "lm_head.weight" in tensor_names():
        return config | {"tie_word_embeddings": False}
    return config


def _read_config(config: HubConfig) -> EncoderDecoderArchitecture:
    common.require(config, {"is_decoder": False, "is_encoder_decoder": True})
    start = config.get("decoder_start_token_id")
    return EncoderDecoderArchitecture(
        vocab_size=config["vocab_size"],
        context=config.get("max_position_embeddings") or _CONTEXT,
        num_layers=config["num_layers"] + config["num_decoder_layers"],
        encoder_layers=config["num_layers"],
        num_heads=config["num_heads"],
        head_dim=config["d_kv"],
        model_dim=config["d_model"],
        mlp_dim=config["d_ff"],
        norm="rms",
        norm_epsilon=config["layer_norm_epsilon"],
        activation=common.read_activation(config["dense_act_fn"]),
        gated_mlp=config["is_gated_act"],
        tie_embeddings=config["tie_word_embeddings"],
        scales_output=config["scale_decoder_outputs"],
        position_buckets=config["relative_attention_num_buckets"],
        longest_distance=config["relative_attention_max_distance"],
        start_token=config["pad_token_id"] or 0 if start is None else start,
    )


def _block(block: fdl.Config, arch: EncoderDecoderArchitecture, index: int) -> fdl.Config:
    block.attention.scale = 1.0
    if index < arch.encoder_layers:
        block.attention.causal = False
        return block
    fdl.update_callable(block, CrossBlock)
    sizes = arch.num_heads, arch.num_kv_heads, arch.head_dim
    names = "num_heads", "num_kv_heads", "head_dim"
    block.cross_attention = fdl.Config(
        CrossAttention, scale=1.0, **dict(zip(names, sizes, strict=True))
    )
    block.cross_attention_norm = norm_config(arch)
    return block


def _layer_tensors(arch: EncoderDecoderArchitecture, index: int) -> Iterator[Tensor]:
    is_decoder, ours = index >= arch.encoder_layers, f"layer_{index}"
    ups = {"wi_0": "gate", "wi_1": "up"} if arch.gated_mlp else {"wi": "up"}
    parts = [("SelfAttention", "attention", _PROJECTIONS)]
    parts += [("EncDecAttention", "cross_attention", _PROJECTIONS)] * is_decoder
    parts += [("DenseReluDense", "mlp", ups | {"wo": "down"})]
    block = (
        f"decoder.block.{index - arch.encoder_layers}" if is_decoder else f"encoder.block.{index}"
    )
    for place, (module, part, matrices) in enumerate(parts):
        theirs = f"{block}.layer.{place}"
        yield from standard.norms({f"{theirs}.layer_norm": f"{ours}.{part}_norm"})
        for a, b in matrices.items():
            yield from standard.linear(f"{theirs}.{module}.{a}", f"{ours}.{part}.{b}")


def _tensors(arch: EncoderDecoderArchitecture) -> list[Tensor]:
    bias = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    norms = {"encoder.final_layer_norm": "encoder_norm", "decoder.final_layer_norm": "final_norm"}
    return [
        Tensor("shared.weight", ("embedding",)),
        Tensor(f"encoder.{bias}", ("encoder_position_bias",)),
        Tensor(f"decoder.{bias}", ("position_bias",)),
        *standard.norms(norms),
        *common.head_tensors(arch),
        *(tensor for index in range(arch.num_layers) for tensor in _layer_tensors(arch, index)),
    ]


FAMILIES = [
    common.Family(
        "t5",
        "T5ForConditionalGeneration",
        _read_config,
        _tensors,
        block=_block,
        decoder=EncoderDecoder,
        base_prefix="",
        buffers=r"\.EncDecAttention\.relative_attention_bias\.weight$",
        copies=tuple(
            (f"{module}.weight", "embedding")
            for module in ("lm_head", "encoder.embed_tokens", "decoder.embed_tokens")
        ),
        complete_config=_complete_config,
        written_keys=("tie_word_embeddings",),
    )
]
