"""The decoder-only language model: one forward pass for training, scoring and decoding."""

from operator import itemgetter
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..core import hardware
from ..core.contracts import Batch, Metrics, Tree
from ..core.errors import UserError
from ..layers.cross_entropy import cross_entropy
from ..layers.dropout import dropout, fold
from ..layers.linear import project, weight
from .block import Block, Layout, apply_block, make_norm
from .config import DecoderConfig

_MOST_UNROLLED_LAYERS = 16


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
        layers = self._layer_params()
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        x, layout = self.embed_tokens(tokens, positions, soft)
        layout = layout._replace(segment_ids=segment_ids)
        x = dropout(x, self.config.dropout, fold(row_keys, len(layers)))

        def run(x: jax.Array, layer: tuple[Any, Tree]) -> tuple[jax.Array, None]:
            index, params = layer
            return apply_block(self.config, params, x, layout, fold(row_keys, index))

        if self._scans() and not self.is_mutable_collection("intermediates"):
            # Stacking here, not in the stored weights, gives both ways the same checkpoint.
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
            x, _ = jax.lax.scan(run, x, (jnp.arange(len(layers)), stacked))
        else:
            for layer in enumerate(layers):
                x, _ = run(x, layer)
                self.sow("intermediates", f"layer_{layer[0]}", x)
        return self.normalize(x)

    def embed_tokens(
        self, tokens: jax.Array, positions: jax.Array, soft: Soft | None = None
    ) -> tuple[jax.Array, Layout]:
        shape = self.config.architecture
        x = self.token_table[tokens].astype(jnp.float32)
        if soft is not None:
            x = jnp.where(soft.present[..., None], soft.vectors, x)
        if shape.rope is None:
            x += self.position_table[positions]
        layout = Layout(shape.rope.rotation(positions, shape.head_dim) if shape.rope else None)
        return nn.with_logical_constraint(x, ("batch", None, None)), layout

    def normalize(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return project(hidden, self.output_table, self.config.dtype)

    def compute_predictions(self, batch: Batch) -> jax.Array:
        """Hidden states, not logits: the loss never holds the logits of a whole batch."""
        row_keys = batch.get("row_keys") if self.config.dropout else None
        layout = batch.get("positions"), batch.get("segment_ids")
        return self(batch["inputs"], *layout, row_keys, self._soft_inputs(batch))

    def compute_loss(self, hidden: jax.Array, batch: Batch) -> tuple[Metrics, Batch]:
        targets, weights = batch["targets"], batch["weights"]
        scores = cross_entropy(hidden, self.output_table, targets, weights, self.config.dtype)
        occupied: Any = batch.get("segment_ids", weights)
        metrics = {
            "loss": (scores.total, weights.sum()),
            "token_accuracy": ((scores.correct * weights).sum(), weights.sum()),
            "tokens": (jnp.count_nonzero(occupied), 1),
        }
        return metrics, {"losses": scores.losses, "correct": scores.correct}

    def score(self, batch: Batch) -> Batch:
        """The log-probability of each row's weighted targets."""
        losses = self.compute_loss(self.compute_predictions(batch), batch)[1]["losses"]
        counts = jnp.count_nonzero(batch["weights"], axis=1)
        return {"logprob": -losses.sum(1), "num_tokens": counts, "token_logprobs": -losses}

    def embed(self, batch: Batch) -> Batch:
        """The mean of each row's last hidden states, without those of segment 0, the padding."""
        real = (batch.get("segment_ids", jnp.ones_like(batch["inputs"])) > 0)[..., None]
        total = jnp.where(real, self.compute_predictions(batch), 0).sum(1)
        return {"embedding": total / jnp.maximum(real.sum(1), 1)}

    def _soft_inputs(self, batch: Batch) -> Soft | None:
        return None

    @nn.nowrap
    def example_batch(self) -> Batch:
        tokens = np.zeros((1, 2), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": np.ones((1, 2), np.float32)}

    @nn.nowrap
    def check_mesh(self, sizes: dict[str, int]) -> None:
        shape, tensor = self.config.architecture, sizes["tensor"]
        if shape.num_kv_heads % tensor:
            fits = [n for n in range(1, shape.num_kv_heads + 1) if shape.num_kv_heads % n == 0]
            raise UserError(
                f"The mesh's tensor axis ({tensor}) must divide the model's "
                f"{shape.num_kv_heads} key-value heads. Sizes that do: {fits}."
            )

    @nn.nowrap
    def rows_at_once(self, batch: Batch) -> int | None:
        """On the CPU, microbatches that stay in the cache are faster and take less memory."""
        tokens = max(512, 2**18 // self.config.architecture.model_dim)
        return max(1, tokens // batch["inputs"].shape[1]) if hardware.on_cpu() else None

    @nn.nowrap
    def training_flops(self, batch: Batch) -> float:
        """Operations in a step on one row: 6 for each weight and token, plus attention."""
        shape, length = self.config.architecture, batch["inputs"].shape[1]
        attention = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
        block = attention + (2 + shape.gated_mlp) * shape.mlp_dim
        weights = shape.model_dim * (shape.num_layers * block + shape.vocab_size)
        mixing = 12 * shape.num_layers * shape.num_heads * shape.head_dim * length
        return length * (6.0 * weights + mixing)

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
    def _scans(self) -> bool:
        if self.config.scan_layers is not None:
            return self.config.scan_layers
        # On the CPU a scan copies each layer's weights, and compiles no sooner.
        return self.config.architecture.num_layers > _MOST_UNROLLED_LAYERS and not hardware.on_cpu()
