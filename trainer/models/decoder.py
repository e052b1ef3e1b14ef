"""The decoder-only language model: one forward pass for training, scoring and decoding."""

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
from ..kernels.cpu.packed import Bundle
from ..kernels.embedding import look_up
from ..kernels.matmul import linear
from ..kernels.paged_attention import Placement
from ..kernels.quantized import dequantized, has_quantized, is_quantized, narrowed
from ..kernels.token_logprobs import TokenScores, fused_token_scores, token_scores
from ..layers import Attention, Context, MoE, dropout, stack, weight
from ..layers.cache import CACHE
from ..layers.dropout import fold
from ..layers.sharing import Sharing
from . import costs, lora
from .config import LORA_TARGETS, DecoderConfig

_TABLES = frozenset({"embedding", "unembedding"})


class InputEmbeddings(NamedTuple):
    """Vectors, [batch, time, width], that stand in for tokens where `present`."""

    vectors: Any
    present: Any


class SplitParams(NamedTuple):
    """A decoder's weights as the engine holds them."""

    outer: Tree
    blocks: list[Tree]


@dataclasses.dataclass
class _Call:
    """What passes between `__call__` and its caller beside the arguments and the hidden states.
    An override of `__call__` therefore need not know of it."""

    real: Any = None
    placement: Placement | None = None
    lengths: Any = None
    sharing: Sharing | None = None
    row_metrics: Batch = dataclasses.field(default_factory=dict)


_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("call")


class Decoder(nn.Module):
    """A language model. Batches hold `inputs`, `targets` and `weights`, each [batch, time], and
    for packed rows `positions` and `segment_ids`.

    Every mode runs `__call__` and then `logits`. A subclass may override those, and
    `embed_tokens` and `normalize`.
    """

    config: DecoderConfig

    def setup(self) -> None:
        arch, std = self.config.architecture, self.config.init_std
        self.token_table = self._table("embedding")
        self.output_table = self.token_table if arch.tie_embeddings else self._table("unembedding")
        if arch.rope is None:
            size = (arch.context, arch.model_dim)
            self.position_table = weight(self, "positions", size, (None, "embed"), std)
        self.final_norm = self.config.norm.clone()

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
        return self.normalize(self._run_blocks(x, context))

    def embed_tokens(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = look_up(self.token_table, tokens, "vocab", self.config.dtype)
        x *= self.config.architecture.embedding_scale
        if self.config.architecture.rope is None:
            x += look_up(self.position_table, positions, None, "float32")
        return x

    def normalize(self, x: jax.Array) -> jax.Array:
        return self.final_norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """From [..., width] to [..., vocabulary], one token at a time."""
        lengths = _call.get(_Call()).lengths
        logits = linear(hidden, self.output_table, self.config.dtype, lengths=lengths)
        cap = self.config.architecture.logit_softcap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def compute_predictions(self, batch: Batch) -> Batch:
        """`hidden` states, not logits: the loss never holds the logits of a whole batch."""
        row_keys = batch.get("row_keys") if self.config.dropout else None
        inputs = batch["inputs"], batch.get("positions"), batch.get("segment_ids"), row_keys
        sharing = Sharing(**batch["sharing"]) if "sharing" in batch else None
        call = _Call(real=_occupied(batch), sharing=sharing)
        with _call.set(call):
            hidden = self(*inputs, self._input_embeddings(batch))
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

    def score(self, batch: Batch) -> Batch:
        """The log-probability of each row's weighted targets."""
        hidden, weights = self.compute_predictions(batch)["hidden"], batch["weights"]
        logprobs = self.token_logprobs(hidden, batch["targets"], weights)
        counts = jnp.count_nonzero(weights, axis=1)
        return {"logprob": logprobs.sum(1), "num_tokens": counts, "token_logprobs": logprobs}

    def embed(self, batch: Batch) -> Batch:
        """The mean of each row's last hidden states, without those of segment 0, the padding."""
        real = (batch.get("segment_ids", jnp.ones_like(batch["inputs"])) > 0)[..., None]
        total = jnp.where(real, self.compute_predictions(batch)["hidden"], 0).sum(1)
        return {"embedding": total / jnp.maximum(real.sum(1), 1)}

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

    def _embed(
        self,
        tokens: jax.Array,
        positions: jax.Array | None,
        segment_ids: jax.Array | None,
        row_keys: jax.Array | None,
        embeddings: InputEmbeddings | None,
    ) -> tuple[jax.Array, Context]:
        config, call = self.config, _call.get(_Call())
        if positions is None:  # A pipeline splits by rows all that the blocks get.
            rows = len(tokens) if "stage" in axes.open_axes() else 1
            positions = jnp.tile(jnp.arange(tokens.shape[1]), (rows, 1))
        x = self.embed_tokens(tokens, positions)
        if embeddings is not None:
            is_learned = config.architecture.rope is None
            offset = look_up(self.position_table, positions, None, "float32") if is_learned else 0
            x = jnp.where(embeddings.present[..., None], embeddings.vectors + offset, x)
        x = axes.constrain(x, "batch", "length")
        x = dropout(x, config.dropout, fold(row_keys, len(config.blocks)))
        x = tuning.for_transfer(x, config.dtype)

        options = config.layer_options
        context = Context(positions, segment_ids, call.real, row_keys, call.placement, {}, options)
        context = context.replace(sharing=call.sharing)
        for attention in config.layers_of(Attention):
            if attention.rope:
                context = context.with_rotation(attention.rope, attention.head_dim)
        return x, context

    def _run_blocks(self, x: jax.Array, context: Context) -> jax.Array:
        config, names = self.config, self.config.block_names
        if self.is_initializing() and not self.has_variable("params", names[0]):
            drawn = stack.init_blocks(
                config.blocks, self.make_rng("params"), x.shape[-1], config.layer_options
            )
            _require_lora_targets(config, drawn)
            for name, params in zip(names, drawn, strict=True):
                self.put_variable("params", name, params)
        params = [nn.unbox(self.get_variable("params", name, {})) for name in names]
        if context.placement:
            for name, block, own in zip(names, config.blocks, params, strict=True):
                x, cache, _ = stack.apply_block(
                    block, own, x, context, self.get_variable(CACHE, name)
                )
                self.put_variable(CACHE, name, cache)
            return x
        scans = self.scans(has_quantized(params))
        x, _call.get(_Call()).row_metrics = stack.run_blocks(
            config.blocks,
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

    @nn.nowrap
    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Decoder, method)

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
        if sizes["stage"] > 1:
            stack.pipeline_pattern(self.config.blocks, sizes["stage"])

    @nn.nowrap
    def rows_at_once(self, batch: Batch) -> int | None:
        """The rows of a microbatch, or None for as many as there are."""
        tiles = [256 * m.num_experts // m.experts_per_token for m in self.config.layers_of(MoE)]
        tokens = tuning.microbatch_tokens(self.config.architecture.model_dim, max(tiles, default=0))
        return tokens and max(1, tokens // batch["inputs"].shape[1])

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
        scans = self.scans(load.has_quantized_weights)
        return costs.step_bytes(self.config, batch["inputs"].shape[1], load, scans)

    @nn.nowrap
    def frozen_forms(self, dtype: str) -> dict[str, str]:
        """Tables take int8 at the least, since their rows are read one by one."""
        return {name: "int8" if name in _TABLES else dtype for name in self.matrix_names()}

    @nn.nowrap
    def matrix_names(self) -> frozenset[str]:
        """The weights that may be narrowed."""
        config, width = self.config, self.config.architecture.model_dim
        return _TABLES | {
            f"{name}.{matrix}"
            for name, block in zip(config.block_names, config.blocks, strict=True)
            for matrix in stack.describe(block, width, False).matrices
        }

    @nn.nowrap
    def training_flops(self, batch: Batch) -> float:
        """Operations in a step on one row."""
        length = batch["inputs"].shape[1]
        return length * costs.flops_per_token(self.config.architecture, length)

    # What the engine calls. It owns the pages, and knows nothing of the weights but these.

    @nn.nowrap
    def cache_spec(self) -> list[Tree]:
        """For each block, an abstract `Store` of one token for each array that it caches."""
        width, specs = self.config.architecture.model_dim, []
        for index, block in enumerate(self.config.blocks):
            specs.append(stack.describe(block, width, True).cache)
            attention = getattr(block, "attention", None)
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
        if context > arch.context and not arch.rope:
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
        names = stack.describe(block, width, True).matrices if block else _TABLES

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
        blocks = (x.opened() if isinstance(x, Bundle) else x for x in params.blocks)
        variables = {
            "params": params.outer | dict(zip(names, blocks, strict=True)),
            CACHE: dict(zip(names, cache, strict=True)),
        }
        inputs = tokens, self._positions(tokens, placement), None, None, embeddings
        with _call.set(_Call(placement=placement)):
            hidden, state = self.apply(variables, *inputs, mutable=[CACHE])
        return hidden, [state[CACHE][name] for name in names]

    @nn.nowrap
    def decoding_logits(self, outer: Tree, hidden: jax.Array, lengths: jax.Array) -> jax.Array:
        """Of what `extend` returned, for rows with so many real tokens."""
        with _call.set(_Call(lengths=lengths)):
            return jnp.float32(self.apply({"params": outer}, hidden, method="logits"))

    @nn.nowrap
    def _positions(self, tokens: jax.Array, placement: Placement) -> jax.Array:
        return jnp.minimum(
            placement.positions(tokens.shape[1]), self.config.architecture.context - 1
        )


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
