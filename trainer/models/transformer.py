"""Tokens through a stack of blocks: the one forward pass of decoders and encoders."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..core import axes, trees
from ..core.errors import UserError, unknown
from ..core.protocols import Batch, Load, Metrics, Tree
from ..kernels import tuning
from ..kernels.embedding import look_up
from ..kernels.matmul import linear
from ..kernels.paged_attention import Placement
from ..kernels.quantized import has_quantized
from ..kernels.token_logprobs import TokenScores, fused_token_scores, token_scores
from ..layers import Attention, Context, MoE, dropout, stack, weight
from ..layers.cache import CACHE
from ..layers.context import Encoded
from ..layers.dropout import fold
from ..layers.sharing import Sharing
from . import costs, lora
from .config import LORA_TARGETS, DecoderConfig


class InputEmbeddings(NamedTuple):
    """Vectors, [batch, time, width], that stand in for tokens where `present`."""

    vectors: Any
    present: Any


@dataclasses.dataclass
class Call:
    """What passes between `__call__` and its caller beside the arguments and the hidden states.
    An override of `__call__` therefore need not know of it."""

    real: Any = None
    placement: Placement | None = None
    lengths: Any = None
    sharing: Sharing | None = None
    source: Encoded | None = None
    row_metrics: Batch = dataclasses.field(default_factory=dict)


current_call: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


class Transformer(nn.Module):
    """The base of the text models. Batches hold `inputs`, `targets` and `weights`, each
    [batch, time], and for packed rows `positions` and `segment_ids`."""

    config: DecoderConfig

    def setup(self) -> None:
        arch, std = self.config.architecture, self.config.init_std
        self.token_table = self._table("embedding")
        self.output_table = self.token_table if arch.tie_embeddings else self._table("unembedding")
        if arch.learns_positions:
            size = (arch.context, arch.model_dim)
            self.position_table = weight(self, "positions", size, (None, "embed"), std)
        self.final_norm = self.config.norm.clone()
        self.pooling = self.config.pooling.clone()

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        row_keys: jax.Array | None = None,
        embeddings: InputEmbeddings | None = None,
    ) -> jax.Array:
        """The last hidden states, [batch, time, width]. Decoding passes only the new tokens."""
        x, context = self._embed(tokens, positions, segment_ids, row_keys, embeddings)
        return self.normalize(self._run_blocks(x, self._complete(context, tokens), self.stacks[-1]))

    def embed_tokens(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = look_up(self.token_table, tokens, "vocab", self.config.dtype)
        x *= self.config.architecture.embedding_scale
        if self.config.architecture.learns_positions:
            x += look_up(self.position_table, positions, None, "float32")
        return x

    def normalize(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """From [..., width] to [..., vocabulary], one token at a time."""
        lengths = current_call.get(Call()).lengths
        logits = linear(hidden, self.output_table, self.config.dtype, lengths=lengths)
        cap = self.config.architecture.logit_softcap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def compute_predictions(self, batch: Batch) -> Batch:
        """`hidden` states, not logits: the loss never holds the logits of a whole batch."""
        row_keys = batch.get("row_keys") if self.config.dropout else None
        inputs = batch["inputs"], batch.get("positions"), batch.get("segment_ids"), row_keys
        sharing = Sharing(**batch["sharing"]) if "sharing" in batch else None
        call = Call(real=_occupied(batch), sharing=sharing, source=self._encoded(batch, row_keys))
        with current_call.set(call):
            hidden = self(*inputs, self._input_embeddings(batch))
        if self.is_initializing() and self.pooling.steps:
            self.pooling(hidden, jnp.zeros(hidden.shape[:2], int), 1)
        return {"hidden": hidden, "row_metrics": call.row_metrics}

    def token_logprobs(
        self, hidden: jax.Array, targets: jax.Array, mask: jax.Array, temperature: float = 1.0
    ) -> jax.Array:
        """The log-probability of each target, and zero where `mask` is. It is differentiable, and
        takes the logits a chunk at a time."""
        return -self._token_scores(hidden, targets, jnp.float32(mask != 0), temperature).losses

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        """Weights may have either sign; the loss is divided by the sum of their sizes."""
        config, weights = self.config, batch["weights"]
        scores, sizes = (
            self._token_scores(predictions["hidden"], batch["targets"], weights),
            abs(weights),
        )
        sums = {"loss": scores.total, "token_accuracy": (scores.correct * sizes).sum()}
        for name, values in predictions.get("row_metrics", {}).items():
            sums[name] = (values * sizes.sum(1)).sum()
        if config.z_loss:
            sums["z_loss"] = (jnp.square(scores.log_normalizers) * sizes).sum()
        factors = {"router_balance": config.balance_loss_weight, "z_loss": config.z_loss}
        for name in (name for name in factors if name in sums):
            sums["auxiliary_loss"] = sums.get("auxiliary_loss", 0) + factors[name] * sums[name]
        metrics: Metrics = {name: (total, sizes.sum()) for name, total in sums.items()}
        metrics["tokens"] = _occupied(batch).sum(), 1
        return metrics, {"losses": scores.losses, "correct": scores.correct}

    def embed(self, batch: Batch) -> Batch:
        """A vector for each row or, in rows of `data.text.groups`, for each of a row's examples.
        By default it is the mean of the last hidden states. Segment 0 is padding."""
        if self.pooling.obstacle:
            raise UserError(self.pooling.obstacle)
        real = batch.get("segment_ids", jnp.ones_like(batch["inputs"])) > 0
        hidden = self.compute_predictions(batch)["hidden"]
        owners = jnp.where(real, batch.get("answer_ids", 0), -1)
        count = batch["examples"].shape[1] if "answer_ids" in batch else 1
        vectors = self.pooling(hidden, owners, count)
        return {"embedding": vectors[:, 0] if count == 1 else vectors}

    @nn.nowrap
    def _table(self, name: str) -> Any:
        config, width = self.config, self.config.architecture.model_dim
        shape, tokens = (config.architecture.vocab_size, width), config.trained_tokens
        table = weight(self, name, shape, ("vocab", "embed"), config.init_std)
        is_frozen = config.lora_rank or config.prefix_length
        # The engine's weights have these rows added in already.
        if self.has_variable("params", f"new_{name}") or (
            tokens and is_frozen and self.is_initializing()
        ):
            rows = weight(self, f"new_{name}", (len(tokens), width), (None, "embed"))
            return lora.plus_rows(table, rows, tokens)
        return table

    def _input_embeddings(self, batch: Batch) -> InputEmbeddings | None:
        return None

    def _encoded(self, batch: Batch, row_keys: jax.Array | None) -> Encoded | None:
        return None

    @nn.nowrap
    def _complete(self, context: Context, tokens: jax.Array) -> Context:
        """Adds what the blocks of this kind of model need."""
        return context

    def _embed(
        self,
        tokens: jax.Array,
        positions: jax.Array | None,
        segment_ids: jax.Array | None,
        row_keys: jax.Array | None,
        embeddings: InputEmbeddings | None,
    ) -> tuple[jax.Array, Context]:
        config, call = self.config, current_call.get(Call())
        if positions is None:  # A pipeline splits by rows all that the blocks get.
            rows = len(tokens) if "stage" in axes.open_axes() else 1
            positions = jnp.tile(jnp.arange(tokens.shape[1]), (rows, 1))
        x = self.embed_tokens(tokens, positions)
        if embeddings is not None:
            is_learned = config.architecture.learns_positions
            offset = look_up(self.position_table, positions, None, "float32") if is_learned else 0
            x = jnp.where(embeddings.present[..., None], embeddings.vectors + offset, x)
        x = axes.constrain(x, "batch", "length")
        x = dropout(x, config.dropout, fold(row_keys, len(config.blocks)))
        x = tuning.for_transfer(x, config.dtype)

        options = config.layer_options
        context = Context(positions, segment_ids, call.real, row_keys, call.placement, {}, options)
        context = context.replace(sharing=call.sharing, source=call.source)
        for attention in config.layers_of(Attention):
            if attention.rope:
                context = context.with_rotation(attention.rope, attention.head_dim)
        return x, context

    def _run_blocks(self, x: jax.Array, context: Context, indices: range) -> jax.Array:
        config, names = self.config, self.config.block_names
        if self.is_initializing() and not self.has_variable("params", names[0]):
            drawn = stack.init_blocks(
                config.blocks, self.make_rng("params"), x.shape[-1], config.layer_options
            )
            _require_lora_targets(config, drawn)
            for name, params in zip(names, drawn, strict=True):
                self.put_variable("params", name, params)
        names, blocks = [names[n] for n in indices], [config.blocks[n] for n in indices]
        params = [nn.unbox(self.get_variable("params", name, {})) for name in names]
        if context.placement:
            for name, block, own in zip(names, blocks, params, strict=True):
                x, cache, _ = stack.apply_block(
                    block, own, x, context, self.get_variable(CACHE, name)
                )
                self.put_variable(CACHE, name, cache)
            return x
        scans = self.scans(has_quantized(params))
        x, current_call.get(Call()).row_metrics = stack.run_blocks(
            blocks,
            params,
            x,
            context,
            scans and not self.is_mutable_collection("intermediates"),
            config.pipeline_microbatches,
            lambda index, x: self.sow("intermediates", names[index], x),
        )
        return x

    def _token_scores(
        self, hidden: jax.Array, targets: jax.Array, weights: Any, temperature: float = 1.0
    ) -> TokenScores:
        config, arch = self.config, self.config.architecture
        if not (self.overrides("logits") or arch.logit_softcap or config.z_loss):
            hidden = hidden if temperature == 1 else jnp.float32(hidden) / temperature
            return fused_token_scores(hidden, self.output_table, targets, weights, config.dtype)
        # `logits` may have weights of its own, which a loop cannot create.
        if self.is_initializing():
            self._check_logits(self.logits(hidden[:, :1]), len(hidden))
        logits = self.logits_function(temperature)
        return token_scores(logits, arch.vocab_size, hidden, targets, weights)

    @nn.nowrap
    def logits_function(self, temperature: float = 1.0) -> Callable[[jax.Array], jax.Array]:
        """`logits` over a temperature, in float32, as a pure function that a loop may call."""
        unbound, variables = self.clone(parent=None), self.variables
        return lambda x: jnp.float32(unbound.apply(variables, x, method="logits")) / temperature

    @nn.nowrap
    def _check_logits(self, logits: jax.Array, rows: int) -> None:
        if logits.shape != (wanted := (rows, 1, self.config.architecture.vocab_size)):
            raise UserError(
                f"{type(self).__name__}.logits must map [..., width] to [..., vocabulary], here "
                f"{list(wanted)}, not {list(logits.shape)}."
            )

    # What the loops ask before they compile.

    @property
    def stacks(self) -> list[range]:
        """The blocks that run in one go. `__call__` runs the last of these."""
        return [range(len(self.config.blocks))]

    @nn.nowrap
    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Transformer, method)

    @nn.nowrap
    def example_batch(self) -> Batch:
        tokens = np.zeros((1, 2), np.int32)
        return {"inputs": tokens, "targets": tokens, "weights": np.ones((1, 2), np.float32)}

    @nn.nowrap
    def check_mesh(self, sizes: dict[str, int]) -> None:
        mixtures = self.config.layers_of(MoE)
        if sizes["expert"] > 1 and not mixtures:
            raise UserError(
                f"The mesh's expert axis ({sizes['expert']}) needs experts, and num_experts is 0."
            )
        for mixture in mixtures:
            axes.require_divides("expert", sizes["expert"], mixture.num_experts, "experts")
        for attention in self.config.layers_of(Attention):
            axes.require_divides(
                "tensor", sizes["tensor"], attention.num_kv_heads, "key-value heads"
            )
        for own in self.stacks if sizes["stage"] > 1 else ():
            stack.pipeline_pattern(self.config.blocks[own.start : own.stop], sizes["stage"])

    @nn.nowrap
    def rows_at_once(self, batch: Batch) -> int | None:
        """The rows of a microbatch, or None for as many as there are."""
        tiles = [256 * m.num_experts // m.experts_per_token for m in self.config.layers_of(MoE)]
        tokens = tuning.microbatch_tokens(self.config.architecture.model_dim, max(tiles, default=0))
        return tokens and max(
            1, tokens // batch["source" if "source" in batch else "inputs"].shape[1]
        )

    @nn.nowrap
    def scans(self, has_quantized_weights: bool) -> bool:
        """A scan stacks the weights, for which those that are quantized leave no room."""
        if self.config.scan_layers is not None:
            return self.config.scan_layers
        return tuning.scans_layers(len(self.config.blocks)) and not has_quantized_weights

    @nn.nowrap
    def remat_choices(self) -> dict[str, Self]:
        """A scan copies all that it keeps, so there `none` is no faster than `dots`."""
        config = self.config
        names = ("dots", "full") if self.scans(False) else ("none", "dots", "full")
        return {
            name: self.clone(config=dataclasses.replace(config, remat=name))
            for name in (names if config.remat == "auto" else (config.remat,))
        }

    @nn.nowrap
    def step_bytes(self, batch: Batch, load: Load) -> dict[str, int]:
        return costs.step_bytes(self.config, batch["inputs"].shape[1], load)

    @nn.nowrap
    def frozen_forms(self, dtype: str) -> dict[str, str]:
        """Embedding tables are int8 even under int4, since their rows are read one by one."""
        return {name: "int8" if name in lora.TABLES else dtype for name in self.matrix_names()}

    @nn.nowrap
    def matrix_names(self) -> frozenset[str]:
        """The weights that may be narrowed."""
        config, width = self.config, self.config.architecture.model_dim
        return frozenset(lora.TABLES) | {
            f"{name}.{matrix}"
            for name, block in zip(config.block_names, config.blocks, strict=True)
            for matrix in stack.describe(block, width, False).matrices
        }

    @nn.nowrap
    def training_flops(self, batch: Batch) -> float:
        """Operations in a step on one row."""
        length = batch["inputs"].shape[1]
        return length * costs.flops_per_token(self.config.architecture, length)


def _require_lora_targets(config: DecoderConfig, blocks: list[Tree]) -> None:
    weights = (
        [name.split(".") for name in trees.flatten(nn.unbox(blocks))] if config.lora_rank else []
    )
    adapted = {parts[-2] for parts in weights if parts[-1] == "lora_a"}
    for name in set(config.lora_targets) - adapted - set(LORA_TARGETS) if weights else ():
        linears = {parts[-2] for parts in weights if parts[-1] == "kernel"}
        raise unknown("entry of lora_targets", name, linears, "It must name a Linear in a block.")


def _occupied(batch: Batch) -> jax.Array:
    return jnp.asarray(batch["segment_ids" if "segment_ids" in batch else "weights"]) != 0
