"""The settings that turn the one decoder into GPT-2, Llama or something between."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import fiddle as fdl
import flax.linen as nn
from fiddle import daglish

from ..core.errors import UserError
from ..layers import Attention, Block, Mlp, MoE, Norm, Rope
from ..layers.context import Options
from ..layers.pooling import Pooling

LORA_TARGETS = ("query", "key", "value", "out", "gate", "up", "down")
"""The built-in layers' matrices. Together they also stand for every other `Linear` in a block."""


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
    norm_scale_offset: float = 0.0
    """Is added to each norm's stored scale."""
    activation: str = "gelu_tanh"
    gated_mlp: bool = False
    qk_norm: bool = False
    biases: tuple[str, ...] = ()
    """Which of `qkv`, `out`, `mlp` and `norm` have a bias."""
    tie_embeddings: bool = True
    embedding_scale: float = 1.0
    sliding_window: int | None = None
    global_layers: tuple[int, ...] = ()
    """The indices of the layers that have no window although others do."""
    causal: bool = True
    num_experts: int = 0
    """With any, each MLP is a mixture of so many, of `mlp_dim` each and without biases."""
    experts_per_token: int = 2
    normalize_gates: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""
    logit_softcap: float | None = None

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
        if self.rope and (self.rope.rotary_dim or self.head_dim) % 2:
            raise UserError(f"RoPE needs an even model_dim / num_heads, not {self.head_dim}.")

    @property
    def learns_positions(self) -> bool:
        """Whether it has a table with a row for each position, which limits its context."""
        return self.rope is None

    def attention_weights(self) -> int:
        """In the matrices of one layer."""
        return 2 * (self.num_heads + self.num_kv_heads) * self.head_dim * self.model_dim

    def mlp_weights(self, index: int) -> int:
        """Those of that layer that one token uses."""
        each = (2 + self.gated_mlp) * self.mlp_dim
        used = each * self.experts_per_token + self.num_experts if self.num_experts else each
        return used * self.model_dim


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """An architecture, and how to initialize, adapt and run it."""

    architecture: Architecture
    blocks: Sequence[nn.Module] = ()
    """One for each layer; by default those that the architecture describes."""
    z_loss: float = 0.0
    dtype: str = "float32"
    precision: str = "default"
    dropout: float = 0.0
    remat: str = "auto"
    """`auto` is `none`, unless training chooses otherwise from an accelerator's memory."""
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
    trained_tokens: tuple[int, ...] = ()
    """Their rows of the tables are trained beside adapters too."""
    pooling: Pooling = dataclasses.field(default_factory=Pooling)
    """How `embed` makes a vector of a text."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_targets", tuple(self.lora_targets))
        arch = self.architecture
        blocks = tuple(
            self.blocks or (_built(block_config(arch, n)) for n in range(arch.num_layers))
        )
        object.__setattr__(self, "blocks", blocks)
        for index, block in enumerate(blocks):
            _check_block(index, block)

    @property
    def block_names(self) -> list[str]:
        return [f"layer_{index}" for index in range(len(self.blocks))]

    @property
    def norm(self) -> nn.Module:
        return _built(norm_config(self.architecture))

    @functools.cached_property
    def layer_options(self) -> Options:
        names = (
            "dtype",
            "precision",
            "dropout",
            "init_std",
            "output_std",
            "lora_rank",
            "lora_scale",
        )
        every = set(self.lora_targets) == set(LORA_TARGETS)
        return Options(
            **{name: getattr(self, name) for name in (*names, "prefix_length")},
            remat="none" if self.remat == "auto" else self.remat,
            lora_targets=None if every else self.lora_targets,
        )

    def layers_of[T](self, kind: type[T]) -> list[T]:
        """The distinct layers of that class, anywhere in the blocks' fields."""
        found: list[Any] = list(dict.fromkeys(self.blocks))
        for layer in found:
            parts = [
                getattr(layer, f.name) for f in dataclasses.fields(layer) if f.name != "parent"
            ]
            found += [part for part in parts if isinstance(part, nn.Module) and part not in found]
        return [layer for layer in found if isinstance(layer, kind)]

    @property
    def output_std(self) -> float:
        """Of the weights that add to the residual stream, which every block does twice."""
        depth = 2 * self.architecture.num_layers
        return 0 if self.zero_init_outputs else self.init_std * depth**-0.5

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0


def norm_config(arch: Architecture) -> fdl.Config:
    centered, use_bias = arch.norm == "layer", "norm" in arch.biases
    norm = fdl.Config(Norm, centered=centered, epsilon=arch.norm_epsilon, use_bias=use_bias)
    if arch.norm_scale_offset:
        norm.scale_offset = arch.norm_scale_offset
    return norm


def block_config(arch: Architecture, index: int = 0) -> fdl.Config:
    """The block that an architecture describes."""
    attention = fdl.Config(
        Attention,
        num_heads=arch.num_heads,
        num_kv_heads=arch.num_kv_heads,
        head_dim=arch.head_dim,
        rope=arch.rope,
        window=None if index in arch.global_layers else arch.sliding_window,
        causal=arch.causal,
        qkv_bias="qkv" in arch.biases,
        out_bias="out" in arch.biases,
    )
    if arch.qk_norm:
        attention.query_norm = fdl.Config(Norm, epsilon=arch.norm_epsilon)
        attention.key_norm = fdl.Config(Norm, epsilon=arch.norm_epsilon)
    sizes = {"hidden_dim": arch.mlp_dim, "activation": arch.activation, "gated": arch.gated_mlp}
    mlp: fdl.Config
    if arch.num_experts:
        routing = ("num_experts", "experts_per_token", "normalize_gates")
        mlp = fdl.Config(MoE, **sizes, **{name: getattr(arch, name) for name in routing})
    else:
        mlp = fdl.Config(Mlp, **sizes, use_bias="mlp" in arch.biases)
    norms = {"attention_norm": norm_config(arch), "mlp_norm": norm_config(arch)}
    return fdl.Config(Block, attention=attention, mlp=mlp, **norms)


def frozen_patterns(blocks: Sequence[fdl.Config]) -> list[str]:
    """For the weights that layers of these blocks name in their `frozen_weights`."""
    layers = [fdl.get_callable(x) for x, _ in daglish.iterate(blocks) if isinstance(x, fdl.Config)]
    names = {name for layer in layers for name in getattr(layer, "frozen_weights", ())}
    return [rf"\.{name}$" for name in sorted(names)]


def _built(config: Any) -> Any:
    """`fdl.build` may not be called while it is building, as it is when it makes this config."""
    if not isinstance(config, fdl.Config):
        return config
    fields: Any = fdl.ordered_arguments(config)
    return fdl.get_callable(config)(**{name: _built(value) for name, value in fields.items()})


def _check_block(index: int, block: Any) -> None:
    if not isinstance(block, nn.Module):
        raise UserError(
            f"block({index}) must return the config of a Linen module, not {block!r:.60}."
        )
    try:
        hash(block)
    except TypeError as error:
        raise UserError(
            f"A layer of block {index} has a field that cannot be compared ({error}). "
            "Use tuples instead of lists, maps and arrays."
        ) from None


def _require_multiple(name: str, size: int, divisor_name: str, divisor: int) -> None:
    if size % divisor:
        raise UserError(f"{name} ({size}) must be a multiple of {divisor_name} ({divisor}).")
