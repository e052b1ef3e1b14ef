"""A decoder that reads a source through an encoder, with T5's relative positions."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..core import axes
from ..core.errors import UserError
from ..core.protocols import Batch, Load, Tree
from ..kernels.paged_attention import Placement
from ..layers import Context, weight
from ..layers.cache import CACHE
from ..layers.context import Encoded
from ..layers.dropout import fold
from . import costs
from .config import Architecture
from .decoder import Decoder, SplitParams
from .transformer import Call, current_call

_ENCODER_KEYS = 2**20  # Folded into the row keys, to keep them apart from the decoder's layers'.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderArchitecture(Architecture):
    """`num_layers` counts both stacks, and the encoder's come first."""

    encoder_layers: int
    position_buckets: int = 32
    longest_distance: int = 128
    """All distances from this one on share a bucket."""
    scales_output: bool = False
    """Whether the last hidden states are divided by the root of their width."""
    start_token: int = 0
    """The decoder's first input."""

    @property
    def learns_positions(self) -> bool:
        return False


class EncoderDecoder(Decoder):
    """Batches also hold `source` and `source_segment_ids`, [batch, source time]. A target reads
    the source with its own segment id. Without `segment_ids`, that is 1."""

    @property
    def arch(self) -> EncoderDecoderArchitecture:
        assert isinstance(self.config.architecture, EncoderDecoderArchitecture)
        return self.config.architecture

    @property
    def stacks(self) -> list[range]:
        middle = self.arch.encoder_layers
        return [range(middle), range(middle, len(self.config.blocks))]

    def setup(self) -> None:
        super().setup()
        shape, std = (self.arch.position_buckets, self.arch.num_heads), self.config.init_std
        self.encoder_biases = weight(self, "encoder_position_bias", shape, std=std)
        self.decoder_biases = weight(self, "position_bias", shape, std=std)
        self.encoder_norm = self.config.norm.clone()

    def encode(
        self, tokens: jax.Array, segment_ids: jax.Array, row_keys: jax.Array | None = None
    ) -> jax.Array:
        """The encoder's output, [batch, time, width]. Segment 0 is padding."""
        with current_call.set(Call()):
            inputs = tokens, None, segment_ids, fold(row_keys, _ENCODER_KEYS), None
            x, context = self._embed(*inputs)
            bias = self._bias(self.encoder_biases, len(tokens), tokens.shape[1], causal=False)
            x = self._run_blocks(x, context.without_padding().replace(bias=bias), self.stacks[0])
        return self.encoder_norm(x)

    def normalize(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x) * (x.shape[-1] ** -0.5 if self.arch.scales_output else 1)

    def embed(self, batch: Batch) -> Batch:
        raise UserError("An encoder-decoder has no embed method. Use --method=score.")

    def _encoded(self, batch: Batch, row_keys: jax.Array | None) -> Encoded:
        ids = batch.get("source_segment_ids", jnp.ones_like(batch["source"]))
        return Encoded(self.encode(batch["source"], ids, row_keys), ids)

    @nn.nowrap
    def _complete(self, context: Context, tokens: jax.Array) -> Context:
        length = context.placement.capacity if context.placement else tokens.shape[1]
        context = context.replace(bias=self._bias(self.decoder_biases, len(tokens), length, True))
        if context.segment_ids is None and not context.placement:
            context = context.replace(segment_ids=jnp.ones_like(tokens))
        return context.without_padding()

    @nn.nowrap
    def _bias(self, table: jax.Array, rows: int, length: int, causal: bool) -> jax.Array:
        buckets = position_buckets(np.arange(1 - length, length), self.arch, causal)
        # As a product, its gradient adds in a fixed order. A GPU's scatter would not.
        chosen = jax.nn.one_hot(buckets, len(table))
        bias = jnp.einsum("db,bh->hd", chosen, jnp.float32(table), precision="highest")
        # A pipeline splits by rows all that the blocks get.
        return jnp.tile(bias, (rows if "stage" in axes.open_axes() else 1, 1, 1))

    @nn.nowrap
    def example_batch(self) -> Batch:
        return super().example_batch() | {"source": np.zeros((1, 2), np.int32)}

    @nn.nowrap
    def training_flops(self, batch: Batch) -> float:
        lengths = batch["source"].shape[1], batch["inputs"].shape[1]
        return costs.encoder_decoder_flops(self.arch, self.arch.encoder_layers, *lengths)

    @nn.nowrap
    def step_bytes(self, batch: Batch, load: Load) -> dict[str, int]:
        lengths = batch["source"].shape[1], batch["inputs"].shape[1]
        sizes = costs.step_bytes(self.config, max(lengths), load)
        scores = costs.unfused_attention_bytes(self.config, max(lengths), load)
        return sizes | {"activations": sizes["activations"] + scores}

    @nn.nowrap
    def cache_sources(
        self,
        params: SplitParams,
        cache: list[Tree],
        tokens: jax.Array,
        segment_ids: jax.Array,
        placement: Placement,
    ) -> list[Tree]:
        """Encodes one packed row, and writes what cross-attention reads of it to the cache.
        `placement` has a row for each token."""
        config, joined, cache = self.config, self._joined(params), list(cache)
        states = self.apply({"params": joined}, tokens, segment_ids, method="encode")
        context = Context(None, segment_ids, placement=placement, options=config.layer_options)
        for n in self.stacks[1]:
            own = {"params": joined[config.block_names[n]], CACHE: cache[n]}
            cache[n] = _cache_source(config.blocks[n], own, states, context.without_padding())
        return cache


@functools.partial(jax.jit, static_argnums=0)
def _cache_source(block: nn.Module, variables: Tree, states: Any, context: Context) -> Tree:
    _, state = block.apply(variables, states, context, method="cache_source", mutable=[CACHE])
    return state[CACHE]


def position_buckets(
    distance: np.ndarray, arch: EncoderDecoderArchitecture, causal: bool
) -> np.ndarray:
    """Half of a direction's buckets take one distance each; the others widen geometrically.
    `distance` is a query's position less a key's."""
    count = arch.position_buckets if causal else arch.position_buckets // 2
    size, exact = np.maximum(distance, 0) if causal else abs(distance), count // 2
    # In float32, like the published models', since some distances lie right on a boundary.
    ratio = np.float32(np.maximum(size, exact)) / np.float32(exact)
    share = np.float32(np.log(np.float64(ratio))) / math.log(arch.longest_distance / exact)
    far = np.minimum(exact + np.int32(share * (count - exact)), count - 1)
    return np.where(size < exact, size, far) + (0 if causal else count * (distance < 0))
