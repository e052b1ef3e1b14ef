"""The language model that generates text: what the engine calls."""

import dataclasses
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core import trees
from ..core.errors import UserError
from ..core.protocols import Batch, Tree
from ..kernels import tuning
from ..kernels.cpu.packed import Bundle
from ..kernels.paged_attention import Placement
from ..kernels.quantized import dequantized, is_quantized, narrowed
from ..layers import Attention, stack
from ..layers.cache import CACHE
from . import lora
from .transformer import Call, Transformer, current_call


class SplitParams(NamedTuple):
    """A decoder's weights as the engine holds them."""

    outer: Tree
    blocks: list[Tree]


class Decoder(Transformer):
    """A language model that predicts each next token.

    Every mode runs `__call__` and then `logits`. A subclass may override those, and
    `embed_tokens` and `normalize`.
    """

    def score(self, batch: Batch) -> Batch:
        """The log-probability of each row's weighted targets."""
        hidden, weights = self.compute_predictions(batch)["hidden"], batch["weights"]
        logprobs = self.token_logprobs(hidden, batch["targets"], weights)
        counts = jnp.count_nonzero(weights, axis=1)
        return {"logprob": logprobs.sum(1), "num_tokens": counts, "token_logprobs": logprobs}

    # The engine owns the pages, and knows nothing of the weights but these methods.

    @nn.nowrap
    def cache_spec(self) -> list[Tree]:
        """For each block, an abstract `Store` of one token for each array that it caches."""
        width, specs = self.config.architecture.model_dim, []
        for index, block in enumerate(self.config.blocks):
            specs.append(stack.describe(block, width, True).cache)
            attention = index in self.stacks[-1] and getattr(block, "attention", None)
            if attention and not getattr(attention, "causal", True):
                raise UserError(f"{type(attention).__name__} is not causal, so it cannot decode.")
            if attention and not specs[-1].get("attention"):
                raise UserError(
                    f"{type(attention).__name__}, the attention of block {index}, caches nothing, "
                    "so it cannot decode. It must pass its queries, keys and values to "
                    "meshloop.layers.attend, or keep what it needs with extend_cache."
                )
        return specs

    @nn.nowrap
    def length_thresholds(self) -> list[int]:
        """The lengths past which all that a sequence has cached must be computed again."""
        ropes = (attention.rope for attention in self.config.layers_of(Attention))
        return sorted({rope.threshold for rope in ropes if rope and rope.threshold})

    @nn.nowrap
    def for_decoding(self, context: int, merged: bool) -> Self:
        """The model for sequences of up to `context` tokens. `merged` weights have no adapters."""
        config, arch = self.config, self.config.architecture
        if context > arch.context and arch.learns_positions:
            raise UserError(
                f"decode_context ({context}) exceeds the model's {arch.context} positions."
            )
        arch = dataclasses.replace(arch, context=max(context, arch.context))
        rank = 0 if merged else config.lora_rank
        return self.clone(
            config=dataclasses.replace(config, architecture=arch, lora_rank=rank, remat="none")
        )

    @nn.nowrap
    def split_params(self, params: Tree) -> SplitParams:
        names = self.config.block_names
        outer = {name: part for name, part in params.items() if name not in names}
        return SplitParams(outer, [params.get(name, {}) for name in names])

    @nn.nowrap
    def convert(
        self, params: Tree, dtype: str, block: nn.Module | None, packs: bool = False
    ) -> Tree:
        """A block's weights, or else the outer ones, for decoding in `weight_dtype`. Matrices are
        narrowed with their adapters apart, since rounding would erase those; `merged` is float32
        with them merged. `auto` follows the model, and leaves quantized weights as they are.
        `packs` lays matrices out for the kernels, after which nothing else can read them."""
        config, width = self.config, self.config.architecture.model_dim
        params = params if block else lora.with_new_rows(params, config.trained_tokens)
        if dtype != "auto":
            params = dequantized(params)
        else:
            dtype = config.precision if block and config.precision != "default" else config.dtype
        if dtype == "merged":
            params = trees.nest(lora.merged(trees.flatten(params), config.lora_scale))
            dtype = "float32"
        if not block and any(map(self.overrides, ("__call__", "embed_tokens", "logits"))):
            packs = False
        names = stack.describe(block, width, True).matrices if block else lora.TABLES

        def held(name: str, x: Any) -> Any:
            if name not in names:
                return x
            if packs and config.precision == "default":
                return tuning.packed(x, dtype, config.dtype)
            return x if is_quantized(x) else narrowed(x, dtype)

        params = trees.nest({n: held(n, x) for n, x in trees.flatten(params, is_quantized).items()})
        return Bundle.of(params) if packs and block else params

    @nn.nowrap
    def extend(
        self,
        params: SplitParams,
        cache: list[Tree],
        tokens: Any,
        placement: Placement,
        embeddings: Any,
    ) -> tuple[jax.Array, list[Tree]]:
        """Runs `__call__` on new tokens. Returns their hidden states and the extended cache."""
        names = self.config.block_names
        variables = {"params": self._joined(params), CACHE: dict(zip(names, cache, strict=True))}
        inputs = tokens, self._positions(tokens, placement), None, None, embeddings
        with current_call.set(Call(placement=placement)):
            hidden, state = self.apply(variables, *inputs, mutable=[CACHE])
        return hidden, [state[CACHE][name] for name in names]

    @nn.nowrap
    def decoding_logits(self, outer: Tree, hidden: jax.Array, lengths: jax.Array) -> jax.Array:
        """Of what `extend` returned, for rows with so many real tokens."""
        with current_call.set(Call(lengths=lengths)):
            return jnp.float32(self.apply({"params": outer}, hidden, method="logits"))

    @nn.nowrap
    def _joined(self, params: SplitParams) -> Tree:
        blocks = (x.opened() if isinstance(x, Bundle) else x for x in params.blocks)
        return params.outer | dict(zip(self.config.block_names, blocks, strict=True))

    @nn.nowrap
    def _positions(self, tokens: jax.Array, placement: Placement) -> jax.Array:
        return jnp.minimum(
            placement.positions(tokens.shape[1]), self.config.architecture.context - 1
        )
