"""What the decoder costs, worked out from its sizes alone."""

from collections.abc import Mapping

from .config import Architecture, DecoderConfig

_LOSS_CHUNK_TOKENS = 8192


def flops_per_token(shape: Architecture, length: int) -> float:
    """In training: 6 for each weight that a token uses, plus attention."""
    attention = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
    mlp = (2 + shape.gated_mlp) * shape.mlp_dim
    if shape.num_experts:
        mlp = mlp * shape.experts_per_token + shape.num_experts
    weights = shape.model_dim * (shape.num_layers * (attention + mlp) + shape.vocab_size)
    return 6.0 * weights + 12 * shape.num_layers * shape.num_heads * shape.head_dim * length


def cache_bytes_per_token(shape: Architecture, dtype: str) -> int:
    head = {"float32": 4, "bfloat16": 2}.get(dtype, 1) * shape.head_dim + 2 * (dtype == "int8")
    return 2 * shape.num_layers * shape.num_kv_heads * head


def activation_bytes(
    config: DecoderConfig, rows: int, length: int, sizes: Mapping[str, int]
) -> int:
    """An estimate of what a step holds on a device beside the state and the gradients, for a
    microbatch of `rows` on that device."""
    shape, tensor, stages = config.architecture, sizes["tensor"], sizes["stage"]
    narrow, width = 2 if config.dtype == "bfloat16" else 4, shape.model_dim
    tokens = rows * length / sizes["sequence"]
    heads = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
    mlp = (2 + shape.gated_mlp) * shape.mlp_dim
    inner = (heads + (0 if shape.num_experts else mlp)) / tensor
    # For each token and layer. The residual stream and its two norms are float32.
    everything = (12 + 2 * narrow) * width + narrow * inner
    kept = {"none": everything, "dots": 8 * width + 4 * inner, "full": 4 * width}[config.remat]
    # A stage has a part of the layers, but also runs while the pipeline fills and drains.
    microbatches = min(rows, config.pipeline_microbatches or 4 * stages)
    layers = shape.num_layers / stages * (microbatches + stages - 1) / microbatches
    block_weights = width * (heads + mlp * max(1, shape.num_experts / sizes["expert"])) / tensor
    # One block's working copy, with its weights and their gradients gathered.
    block = 2 * tokens * everything + (4 + narrow) * block_weights
    logits = min(tokens / stages, _LOSS_CHUNK_TOKENS * tensor) * (8 + narrow)
    loss = shape.vocab_size / tensor * (logits + (8 + narrow) * width)
    return int(tokens * layers * kept + max(block, loss))
