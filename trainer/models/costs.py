"""What the decoder costs, worked out from its sizes alone."""

from ..core.protocols import Load
from .config import Architecture, DecoderConfig

_LOSS_CHUNK_TOKENS = 8192


def flops_per_token(arch: Architecture, length: int) -> float:
    """In training: 6 for each weight that a token uses, plus attention."""
    weights = arch.model_dim * arch.vocab_size + arch.num_layers * arch.attention_weights()
    weights += sum(map(arch.mlp_weights, range(arch.num_layers)))
    return 6.0 * weights + 12 * arch.num_layers * arch.num_heads * arch.head_dim * length


def step_bytes(config: DecoderConfig, length: int, load: Load) -> dict[str, int]:
    """An estimate of what a step holds on an accelerator beside the state. Its factors were fitted
    to the programs that XLA compiles for an H100."""
    arch, sizes = config.architecture, load.mesh_sizes
    tensor, stages, experts = sizes["tensor"], sizes["stage"], sizes["expert"]
    narrow, width = 2 if config.dtype == "bfloat16" else 4, arch.model_dim
    tokens = load.rows * length / sizes["sequence"]

    # For each token and layer, in elements.
    heads = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim
    hidden = 0 if arch.num_experts else arch.mlp_dim / tensor
    products = 2 * width + heads / tensor + (1 + arch.gated_mlp) * hidden
    # Buffers have room for all the tokens along `expert` to choose one device's experts.
    pairs = arch.experts_per_token * experts if arch.num_experts else 0
    routed = pairs * (width + (2 + arch.gated_mlp) * arch.mlp_dim / tensor)
    everything = products + 5 * width + hidden + routed
    kept = {"none": everything, "dots": products, "full": width}[config.layer_options.remat]
    # A stage has a part of the layers, but also runs while the pipeline fills and drains.
    parts = min(load.rows, config.pipeline_microbatches or 4 * stages) if stages > 1 else 1
    layers = arch.num_layers / stages * (parts + stages - 1) / parts if load.trainable else 0

    mlp = (2 + arch.gated_mlp) * arch.mlp_dim * max(1, arch.num_experts / experts)
    is_gathered = sizes["fsdp"] * experts * sizes["sequence"] * stages > 1
    block_weights = narrow * (arch.attention_weights() + width * mlp) / tensor
    block = tokens / parts * narrow * (1.5 * everything + 2.5 * routed + length / 8)
    block += block_weights * (3 if is_gathered else 1)
    logits = min(tokens / stages, _LOSS_CHUNK_TOKENS * tensor) * (4 + narrow)
    table_gradient = 0 if load.has_quantized_weights else 4
    loss = arch.vocab_size / tensor * (logits + (table_gradient + narrow) * width)
    copies = 0 if load.has_quantized_weights else narrow * load.weights
    if is_gathered and config.layer_options.remat == "none":  # The backward pass reuses them.
        copies += int(layers * block_weights)
    return {
        "gradients": load.trainable * (4 * (load.microbatches > 1) + narrow),
        "activations": int(narrow * tokens * layers * kept + max(block, loss)),
        "narrowed weights": copies,
    }


def encoder_decoder_flops(
    arch: Architecture, encoder_layers: int, source: int, target: int
) -> float:
    """In training, for a row with so many tokens on each side."""
    decoder_layers, attention = arch.num_layers - encoder_layers, arch.attention_weights()
    block, cross = attention + arch.mlp_weights(0), decoder_layers * attention / 2
    weights = source * (encoder_layers * block + cross)
    weights += target * (decoder_layers * block + cross + arch.model_dim * arch.vocab_size)
    pairs = encoder_layers * source**2 + decoder_layers * target * (source + target)
    return 6.0 * weights + 12 * arch.num_heads * arch.head_dim * pairs


def unfused_attention_bytes(config: DecoderConfig, length: int, load: Load) -> int:
    """The reference kernel holds a score and a probability for each pair of tokens."""
    arch = config.architecture
    keeps_all = load.trainable and config.layer_options.remat == "none"
    heads = load.rows * arch.num_heads // load.mesh_sizes["tensor"]
    return 8 * heads * length * min(length, 1024) * (arch.num_layers if keeps_all else 2)
