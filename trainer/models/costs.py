"""What the decoder costs, worked out from its sizes alone."""

from collections.abc import Mapping

from .config import Architecture, DecoderConfig

_LOSS_CHUNK_TOKENS = 8192


def flops_per_token(arch: Architecture, length: int) -> float:
    """In training: 6 for each weight that a token uses, plus attention."""
    attention = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim
    mlp = (2 + arch.gated_mlp) * arch.mlp_dim
    if arch.num_experts:
        mlp = mlp * arch.experts_per_token + arch.num_experts
    weights = arch.model_dim * (arch.num_layers * (attention + mlp) + arch.vocab_size)
    return 6.0 * weights + 12 * arch.num_layers * arch.num_heads * arch.head_dim * length


def activation_bytes(
    config: DecoderConfig, rows: int, length: int, sizes: Mapping[str, int]
) -> int:
    """An estimate of what a step holds on a device beside the state and the gradients, for a
    microbatch of `rows` on that device."""
    arch, tensor, stages = config.architecture, sizes["tensor"], sizes["stage"]
    narrow, width = 2 if config.dtype == "bfloat16" else 4, arch.model_dim
    tokens = rows * length / sizes["sequence"]
    heads = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim
    mlp = (2 + arch.gated_mlp) * arch.mlp_dim
    inner = (heads + (0 if arch.num_experts else mlp)) / tensor
    # For each token and layer. The residual stream and its two norms are float32.
    everything = (12 + 2 * narrow) * width + narrow * inner
    kept = {"none": everything, "dots": 8 * width + 4 * inner, "full": 4 * width}[config.remat]
    # A stage has a part of the layers, but also runs while the pipeline fills and drains.
    microbatches = min(rows, config.pipeline_microbatches or 4 * stages)
    layers = arch.num_layers / stages * (microbatches + stages - 1) / microbatches
    block_weights = width * (heads + mlp * max(1, arch.num_experts / sizes["expert"])) / tensor
    # One block's working copy, with its weights and their gradients gathered.
    block = 2 * tokens * everything + (4 + narrow) * block_weights
    logits = min(tokens / stages, _LOSS_CHUNK_TOKENS * tensor) * (8 + narrow)
    loss = arch.vocab_size / tensor * (logits + (8 + narrow) * width)
    return int(tokens * layers * kept + max(block, loss))
