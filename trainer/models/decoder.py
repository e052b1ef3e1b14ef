"""The decoder-only language model: one forward pass for training, scoring and decoding."""

import dataclasses
from operator import itemgetter
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..core import axes, hardware
from ..core.contracts import Batch, Metrics, Tree
from ..core.errors import UserError
from ..layers.cross_entropy import cross_entropy
from ..layers.dropout import dropout, fold
from ..layers.linear import project, weight
from ..layers.pipeline import pipelined
from . import costs
from .block import Block, Layout, apply_block, make_norm
from .config import DecoderConfig
from .mixture import ROUTER_METRICS, router_metrics

_MOST_UNROLLED_LAYERS = 16
_LARGE_ON_A_CPU = 2**22  # Tokens x width x layers, of which a step keeps some 160 bytes each.


class Soft(NamedTuple):
    """Vectors, [batch, time, width], that stand in for tokens where `present`."""

    vectors: Any
    present: Any


class Decoder(nn.Module):
    """Batches hold `inputs`, `targets` and `weights`, each [batch, time], and for packed rows
    `positions` and `segment_ids`."""

    config: DecoderConfig

    def setup(self) -> None:
        shape, std = self.config.architecture, self.config.init_std
        table = (shape.vocab_size, shape.model_dim), ("vocab", "embed"), std
        self.token_table = weight(self, "embedding", *table)
        self.output_table = self.token_table
        if not shape.tie_embeddings:
            self.output_table = weight(self, "unembedding", *table)
        if shape.rope is None:
            size = (shape.context, shape.model_dim)
            self.position_table = weight(self, "positions", size, (None, "embed"), std)
        self.final_norm = make_norm(shape, "final_norm")

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        row_keys: jax.Array | None = None,
        soft: Soft | None = None,
    ) -> jax.Array:
        """The last hidden states, [batch, time, width].

        The engine runs the same three stages, `embed_tokens`, `apply_block` and `normalize`, and
        hands each block its cache.
        """
        layout = Layout(segment_ids=segment_ids)
        return self._run(tokens, positions, layout, row_keys, soft)["hidden"]

    def _run(
        self,
        tokens: jax.Array,
        positions: jax.Array | None,
        given: Layout,
        row_keys: jax.Array | None,
        soft: Soft | None,
    ) -> Batch:
        config, layers = self._config_for(tokens.size), self._layer_params()
        stages = axes.open_axes().get("stage")
        if positions is None:  # A pipeline splits by rows all that the blocks get.
            positions = jnp.tile(jnp.arange(tokens.shape[1]), (len(tokens) if stages else 1, 1))
        x, layout = self.embed_tokens(tokens, positions, soft)
        x = dropout(x, config.dropout, fold(row_keys, len(layers)))
        flow: Batch = {"hidden": x}
        if config.architecture.num_experts:
            flow["routing"] = jnp.zeros((len(x), len(ROUTER_METRICS)))
        context = given._replace(rotation=layout.rotation), row_keys

        def run_one(layer: tuple[Any, Tree], flow: Batch, context: Any) -> Batch:
            (index, params), (layout, row_keys) = layer, context
            x, _, routing = apply_block(
                config, params, flow["hidden"], layout, fold(row_keys, index)
            )
            if routing is None:
                return {"hidden": x}
            return {"hidden": x, "routing": flow["routing"] + routing / len(layers)}

        def scan(stacked: Tree, flow: Batch, context: Any) -> Batch:
            flow, _ = jax.lax.scan(lambda f, one: (run_one(one, f, context), None), flow, stacked)
            return flow

        if (stages or self._scans()) and not self.is_mutable_collection("intermediates"):
            # Stacking here, not in the stored weights, gives every way the same checkpoint.
            stacked = jnp.arange(len(layers)), jax.tree.map(lambda *x: jnp.stack(x), *layers)
            if stages:
                flow = pipelined(scan, stacked, flow, context, config.pipeline_microbatches)
            else:
                flow = scan(stacked, flow, context)
        else:
            for layer in enumerate(layers):
                flow = run_one(layer, flow, context)
                self.sow("intermediates", f"layer_{layer[0]}", flow["hidden"])
        return flow | {"hidden": self.normalize(flow["hidden"])}

    def embed_tokens(
        self, tokens: jax.Array, positions: jax.Array, soft: Soft | None = None
    ) -> tuple[jax.Array, Layout]:
        shape = self.config.architecture
        x = _look_up(self.token_table, tokens, "vocab").astype(jnp.float32)
        if soft is not None:
            x = jnp.where(soft.present[..., None], soft.vectors, x)
        if shape.rope is None:
            x += _look_up(self.position_table, positions, None)
        layout = Layout(shape.rope.rotation(positions, shape.head_dim) if shape.rope else None)
        return axes.constrain(x, "batch", "length"), layout

    def normalize(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return project(hidden, self.output_table, self.config.dtype)

    def compute_predictions(self, batch: Batch) -> Batch:
        """`hidden` states, not logits: the loss never holds the logits of a whole batch."""
        row_keys = batch.get("row_keys") if self.config.dropout else None
        layout = Layout(None, batch.get("segment_ids"))
        if self.config.architecture.num_experts:
            layout = layout._replace(real=_occupied(batch))
        return self._run(
            batch["inputs"], batch.get("positions"), layout, row_keys, self._soft_inputs(batch)
        )

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        config, hidden, weights = self.config, predictions["hidden"], batch["weights"]
        scores = cross_entropy(hidden, self.output_table, batch["targets"], weights, config.dtype)
        metrics = {
            "loss": (scores.total, weights.sum()),
            "token_accuracy": ((scores.correct * weights).sum(), weights.sum()),
            "tokens": (_occupied(batch).sum(), 1),
        }
        if "routing" in predictions:
            metrics |= router_metrics(
                predictions["routing"], weights.sum(1), config.balance_loss_weight
            )
        return metrics, {"losses": scores.losses, "correct": scores.correct}

    def score(self, batch: Batch) -> Batch:
        """The log-probability of each row's weighted targets."""
        losses = self.compute_loss(self.compute_predictions(batch), batch)[1]["losses"]
        counts = jnp.count_nonzero(batch["weights"], axis=1)
        return {"logprob": -losses.sum(1), "num_tokens": counts, "token_logprobs": -losses}

    def embed(self, batch: Batch) -> Batch:
        """The mean of each row's last hidden states, without those of segment 0, the padding."""
        real = (batch.get("segment_ids", jnp.ones_like(batch["inputs"])) > 0)[..., None]
        total = jnp.where(real, self.compute_predictions(batch)["hidden"], 0).sum(1)
        return {"embedding": total / jnp.maximum(real.sum(1), 1)}

    def _soft_inputs(self, batch: Batch) -> Soft | None:
        return None

    @nn.nowrap
    def example_batch(self) -> Batch:
        tokens = np.zeros((1, 2), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": np.ones((1, 2), np.float32)}

    @nn.nowrap
    def check_mesh(self, sizes: dict[str, int]) -> None:
        shape = self.config.architecture
        if sizes["expert"] > 1 and not shape.num_experts:
            raise UserError(
                f"The mesh's expert axis ({sizes['expert']}) needs experts, and num_experts is 0."
            )
        axes.require_divides("tensor", sizes["tensor"], shape.num_kv_heads, "key-value heads")
        axes.require_divides("expert", sizes["expert"], shape.num_experts, "experts")
        axes.require_divides("stage", sizes["stage"], shape.num_layers, "layers")

    @nn.nowrap
    def rows_at_once(self, batch: Batch) -> int | None:
        """On the CPU, microbatches that stay in the cache are faster and take less memory."""
        shape = self.config.architecture
        tokens = max(
            512, 2**18 // shape.model_dim, 256 * shape.num_experts // shape.experts_per_token
        )
        return max(1, tokens // batch["inputs"].shape[1]) if hardware.on_cpu() else None

    @nn.nowrap
    def training_flops(self, batch: Batch) -> float:
        """Operations in a step on one row."""
        length = batch["inputs"].shape[1]
        return length * costs.flops_per_token(self.config.architecture, length)

    @nn.nowrap
    def _layer_params(self) -> list[Tree]:
        shape = self.config.architecture
        names = [f"layer_{index}" for index in range(shape.num_layers)]
        if not self.has_variable("params", names[0]):
            # Drawing all layers together compiles in a fraction of the time.
            x = jnp.zeros((1, 2, shape.model_dim))
            init = jax.vmap(lambda key: Block(self.config, parent=None).init(key, x, Layout()))
            stacked = init(jax.random.split(self.make_rng("params"), len(names)))["params"]
            for index, name in enumerate(names):
                self.put_variable("params", name, jax.tree.map(itemgetter(index), stacked))
        return [nn.unbox(self.get_variable("params", name)) for name in names]

    @nn.nowrap
    def _config_for(self, tokens: int) -> DecoderConfig:
        """On the CPU, what needs no product or random number is as quickly computed again as
        fetched. That saves a third of the memory but compiles slower, so small steps do without."""
        config, shape = self.config, self.config.architecture
        is_large = tokens * shape.model_dim * shape.num_layers > _LARGE_ON_A_CPU
        if is_large and hardware.on_cpu() and config.remat == "none" and not config.dropout:
            return dataclasses.replace(config, remat="elementwise")
        return config

    @nn.nowrap
    def _scans(self) -> bool:
        if self.config.scan_layers is not None:
            return self.config.scan_layers
        # On the CPU a scan copies each layer's weights, and compiles no sooner.
        return self.config.architecture.num_layers > _MOST_UNROLLED_LAYERS and not hardware.on_cpu()


def _occupied(batch: Batch) -> jax.Array:
    return jnp.asarray(batch["segment_ids" if "segment_ids" in batch else "weights"]) != 0


def _look_up(table: Any, indices: jax.Array, axis: str | None) -> jax.Array:
    """Whole rows are gathered first; the compiler would otherwise replicate the whole batch."""
    return jax.tree.map(lambda part: axes.constrain(part, axis, "embed"), table)[indices]
