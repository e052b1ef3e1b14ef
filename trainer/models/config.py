"""The settings that turn the one decoder into GPT-2, Llama or something between."""

import dataclasses
from typing import Literal, get_args

from ..core.errors import UserError
from ..layers.rope import Rope

LoraTarget = Literal["query", "key", "value", "out", "gate", "up", "down"]
LORA_TARGETS = get_args(LoraTarget)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the weights mean. The defaults are GPT-2's blocks without biases."""

    vocab_size: int
    context: int
    num_layers: int
    num_heads: int
    model_dim: int
    num_kv_heads: int = 0
    """This and the next two follow from the sizes above when zero."""
    head_dim: int = 0
    mlp_dim: int = 0
    rope: Rope | None = None
    """Without it, positions are learned."""
    norm: str = "layer"
    norm_epsilon: float = 1e-5
    activation: str = "gelu_tanh"
    gated_mlp: bool = False
    qk_norm: bool = False
    biases: tuple[str, ...] = ()
    """Which of `qkv`, `out`, `mlp` and `norm` have a bias."""
    tie_embeddings: bool = True
    sliding_window: int | None = None
    causal: bool = True
    num_experts: int = 0
    """With any, each MLP is a mixture of so many, of `mlp_dim` each and without biases."""
    experts_per_token: int = 2
    normalize_gates: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    def __post_init__(self) -> None:
        if not self.head_dim:
            _require_multiple("model_dim", self.model_dim, "num_heads", self.num_heads)
        derived = {
            "num_kv_heads": self.num_heads,
            "head_dim": self.model_dim // self.num_heads,
            "mlp_dim": 4 * self.model_dim,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        _require_multiple("num_heads", self.num_heads, "num_kv_heads", self.num_kv_heads)
        if 0 < self.num_experts < self.experts_per_token:
            raise UserError(
                f"experts_per_token ({self.experts_per_token}) exceeds "
                f"num_experts ({self.num_experts})."
            )
        if self.rope and self.head_dim % 2:
            raise UserError(f"RoPE needs an even model_dim / num_heads, not {self.head_dim}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """An architecture, and how to initialize, adapt and run it."""

    architecture: Architecture
    dtype: str = "float32"
    dropout: float = 0.0
    remat: str = "none"
    scan_layers: bool | None = None
    pipeline_microbatches: int | None = None
    balance_loss_weight: float = 0.01
    init_std: float = 0.02
    zero_init_outputs: bool = False
    lora_rank: int = 0
    lora_alpha: float | None = None
    """The adapter is scaled by `lora_alpha / lora_rank`; None makes that 1."""
    lora_targets: tuple[str, ...] = LORA_TARGETS
    prefix_length: int = 0
    """Learned keys and values in each layer, which every token sees."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_targets", tuple(self.lora_targets))

    @property
    def output_std(self) -> float:
        """Of the weights that add to the residual stream, which every block does twice."""
        depth = 2 * self.architecture.num_layers
        return 0 if self.zero_init_outputs else self.init_std * depth**-0.5

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0


def _require_multiple(name: str, size: int, divisor_name: str, divisor: int) -> None:
    if size % divisor:
        raise UserError(f"{name} ({size}) must be a multiple of {divisor_name} ({divisor}).")
