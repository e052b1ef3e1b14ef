"""The base classes of the built-in language models: their knobs, and the configs that follow."""

from typing import Annotated, Any, ClassVar, Literal

import fiddle as fdl

from ..trainer.config.build import build
from ..trainer.config.knobs import Files, Role
from ..trainer.config.values import Count, Natural, NonNegative, Positive, Range, Texts
from ..trainer.core.errors import UserError
from ..trainer.data.text.dataset import TextDataset
from ..trainer.data.text.prompts import PromptSet
from ..trainer.hub import assets
from ..trainer.inference.settings import EngineSettings, Sampling
from ..trainer.kernels import target
from ..trainer.layers.rope import Rope
from ..trainer.models import lora
from ..trainer.models.config import (
    LORA_TARGETS,
    Architecture,
    DecoderConfig,
    block_config,
    frozen_patterns,
)
from ..trainer.models.decoder import Decoder
from ..trainer.tasks.task import Task
from .recipe import EvalFiles, Recipe, as_list

WEIGHTS = Role.WEIGHTS


class LanguageModel(Recipe, Sampling, EngineSettings):
    """The decoder on text. Subclasses say where its architecture comes from."""

    train_files: Annotated[str | list[str] | dict[str, Positive] | None, Role.PATH, Role.DATA] = (
        None
    )
    """Files, folders or datasets to train on; a map gives each a weight."""
    mixture_schedule: Annotated[dict[Natural | str, dict[str, NonNegative]], Role.PATH] = {}
    """Maps a step to the weights that `train_files` has after it."""
    eval_files: EvalFiles = None
    """Files, folders or datasets to evaluate on; a map gives each set a name."""
    decode_files: Files = None
    """Files with a prompt in each row."""
    prompts: Texts = []
    """Text to continue, where there are no `decode_files`."""
    num_fewshot: Annotated[int, Range(0, 1000)] = 0
    """How many solved rows of `train_files` go before each prompt in decoding."""
    answer_pattern: str | None = None
    """A regular expression whose last match, in output and reference, is compared."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] = "uint16"
    """The type of the ids in a .bin file."""
    packing: bool = True
    """Lets several examples share a row."""
    seq_len: Annotated[Count | None, Role.KEPT] = None
    """Tokens in a row."""
    tokenizer: Annotated[str | None, WEIGHTS, Role.FOLDER] = "byte"
    """byte, char, bpe, a hub name, a folder or a tokenizer.json."""
    add_bos: Annotated[bool | None, WEIGHTS] = None
    """Whether texts start with BOS. None leaves that to the tokenizer."""
    chat_template: Annotated[str | None, WEIGHTS, Role.FOLDER] = None
    """chatml, a Jinja file, or a model whose template is taken."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, unless a row has its own."""
    add_tokens: Annotated[list[str], WEIGHTS] = []
    """Texts that each become one new token."""

    matmul_precision: Literal["default", "int8", "fp8"] = "default"
    """Multiplies in int8 or fp8 in the blocks' linear layers."""
    frozen_dtype: Annotated[Literal["auto", "int8", "int4"], WEIGHTS] = "auto"
    """The dtype in which frozen matrices are stored."""
    remat: Literal["auto", "none", "dots", "full"] = "auto"
    """How much of a block the backward pass computes again, to save memory."""
    scan_layers: bool | None = None
    """Runs equal layers as a scan, which compiles faster. None chooses it."""
    pipeline_microbatches: Count | None = None
    """Into how many parts a pipeline splits a microbatch."""
    balance_loss_weight: NonNegative = 0.01
    """The weight of the loss that spreads tokens evenly among experts."""
    lora_rank: Annotated[Natural, WEIGHTS] = 0
    """Above 0, trains adapters of this rank and freezes the rest."""
    lora_alpha: Annotated[Positive | None, WEIGHTS] = None
    """Adapters are scaled by this over `lora_rank`. None makes that 1."""
    lora_targets: Annotated[list[str], WEIGHTS] = list(LORA_TARGETS)
    """Names of the linear layers that get adapters."""
    prefix_length: Annotated[Natural, WEIGHTS] = 0
    """Above 0, trains this many keys and values in each layer and freezes the rest."""
    train_also: str | list[str] = []
    """Patterns of weights that are trained beside adapters."""
    train_new_weights: Annotated[bool, Role.KEPT] = True
    """Whether weights that the pretrained model lacks are trained beside adapters."""
    logit_softcap: Annotated[Positive | None, WEIGHTS] = None
    """Bounds the logits smoothly, as cap * tanh(logits / cap)."""
    z_loss: NonNegative = 0.0
    """The weight of the loss that keeps logits small."""

    attention: ClassVar[type | None] = None
    mlp: ClassVar[type | None] = None
    """Classes that take the place of those layers in every block."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "prompts" and value and "decode_files" not in self.overridden():
            self.decode_files = None  # Or one that a checkpoint or a class names would win.

    def architecture(self) -> fdl.Config:
        raise NotImplementedError

    @property
    def arch(self) -> Architecture:
        """The sizes of the layers, as values. The vocabulary and the context are not final here."""
        return build(fdl.copy_with(self.architecture(), vocab_size=0))

    def block(self, index: int) -> fdl.Config:
        """The config of one block, with `attention`, `mlp`, `attention_norm` and `mlp_norm`."""
        block = self._standard_block(index)
        for name in ("attention", "mlp"):
            if kind := getattr(type(self), name):
                try:
                    fdl.update_callable(getattr(block, name), kind)
                except TypeError as error:
                    raise UserError(f"{name} = {kind!r} does not fit: {error}") from None
        return block

    def blocks(self) -> list[fdl.Config]:
        configs = [self.block(index) for index in range(self.arch.num_layers)]
        for index, config in enumerate(configs):
            if not isinstance(config, fdl.Config):
                raise UserError(f"block({index}) must return a Fiddle config, not {config!r:.60}.")
        return configs

    def _standard_block(self, index: int) -> fdl.Config:
        return block_config(self.arch, index)

    def tokenizer_config(self) -> fdl.Config | None:
        if self.tokenizer is None:
            if self.chat_template or self.add_tokens or self.chat_template_kwargs:
                raise UserError("chat_template and add_tokens need a tokenizer, and that is None.")
            return None
        # A tokenizer of characters needs all that the model will meet; merges must not.
        held_out = (
            self.evaluation_sources("validation").values() if self.tokenizer == "char" else ()
        )
        sources, size = [self.source("train_files"), *held_out], getattr(self, "vocab_size", None)
        return fdl.Config(
            assets.load_tokenizer,
            self.tokenizer,
            self.assets,
            sources,
            self._tokenizer_changes,
            vocab_size=size,
        )

    @property
    def _tokenizer_changes(self) -> fdl.Config:
        names = ("add_bos", "chat_template", "add_tokens", "chat_template_kwargs")
        return fdl.Config(assets.TokenizerChanges, **{name: getattr(self, name) for name in names})

    @property
    def _lora(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("lora_rank", "lora_alpha", "lora_targets")}

    def task(self) -> fdl.Config:
        decoder = fdl.Config(
            DecoderConfig,
            architecture=self._fitted_arch,
            blocks=self.blocks(),
            z_loss=self.z_loss,
            dtype=fdl.Config(target.resolve_dtype, self.dtype),
            precision=fdl.Config(target.checked_precision, self.matmul_precision),
            dropout=self.dropout,
            remat=self.remat,
            scan_layers=self.scan_layers,
            pipeline_microbatches=self.pipeline_microbatches,
            balance_loss_weight=self.balance_loss_weight,
            **self._lora,
            prefix_length=self.prefix_length,
            trained_tokens=fdl.Config(assets.trained_tokens_of, self.tokenizer_config()),
        )
        learner = self.learner()
        learner.train_only = lora.ADAPTER if decoder.lora_rank or self.prefix_length else None
        learner.freeze = [*learner.freeze, *frozen_patterns(decoder.blocks)]
        learner.train_also = as_list(self.train_also)
        if learner.train_only and self.train_new_weights and self.warm_start_dir:
            learner.train_also += self.warm_start_skip
        return fdl.Config(
            Task,
            model=fdl.Config(Decoder, decoder),
            learner=learner,
            tokenizer=self.tokenizer_config(),
            train_new_weights=self.train_new_weights,
            frozen_dtype=self.frozen_dtype,
        )

    def datasets(self) -> list[fdl.Config]:
        training = self.text_dataset("train", "train_files", is_training=True)
        training.mixture_schedule = self.mixture_schedule
        sources = self.evaluation_sources("validation").items()
        return [
            training,
            *(
                fdl.copy_with(self.text_dataset(name, "eval_files"), source=source)
                for name, source in sources
            ),
        ]

    def decoder_datasets(self) -> list[fdl.Config]:
        if self.decode_files and self.prompts and self.overridden() >= {"prompts", "decode_files"}:
            raise UserError("prompts and decode_files are both set. Leave one out.")
        prompts = fdl.Config(
            PromptSet,
            name="prompts",
            source=self.source("decode_files"),
            prompts=as_list(self.prompts),
            tokenizer=self.tokenizer_config(),
            num_fewshot=self.num_fewshot,
            shots=self.source("train_files") if self.num_fewshot else None,
            answer_pattern=self.answer_pattern,
        )
        return [prompts]

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        return fdl.Config(
            TextDataset,
            name=name,
            is_training=is_training,
            batch_size=self.batch_size,
            source=self.source(knob),
            tokenizer=self.tokenizer_config(),
            vocab_size=fdl.Config(assets.vocabulary_of, self._fitted_arch),
            seq_len=fdl.Config(assets.window_length, self._fitted_arch, self.seq_len),
            seed=self.seed,
            packing=self.packing,
            token_dtype=self.token_dtype,
        )

    @property
    def _fitted_arch(self) -> fdl.Config:
        return fdl.Config(
            assets.fitted, self.architecture(), self.tokenizer_config(), self.seq_len, self.assets
        )


class FromScratch(LanguageModel):
    """A decoder whose architecture is spelt out in knobs. The defaults are GPT-2's blocks without
    biases; `LlamaBlocks` has the other kind."""

    seq_len: int = 256
    num_layers: Annotated[Count, WEIGHTS] = 4
    """The number of blocks."""
    num_heads: Annotated[Count, WEIGHTS] = 4
    """Query heads in each attention layer."""
    model_dim: Annotated[Count, WEIGHTS] = 128
    """The width of the residual stream."""
    vocab_size: Annotated[Count | None, WEIGHTS] = None
    """Rows of the embedding; None is the tokenizer's. `tokenizer=bpe` learns this many."""
    num_kv_heads: Annotated[Count | None, WEIGHTS] = None
    """Key-value heads, which groups of query heads share. None is `num_heads`."""
    head_dim: Annotated[Count | None, WEIGHTS] = None
    """The size of a head. None is `model_dim` over `num_heads`."""
    mlp_dim: Annotated[Count | None, WEIGHTS] = None
    """The MLP's inner width. None is four times `model_dim`."""
    positions: Annotated[Literal["learned", "rope"], WEIGHTS] = "learned"
    """A learned table, or rotary embeddings."""
    rope_theta: Annotated[Positive, WEIGHTS] = 10_000.0
    """The base of the rotary frequencies."""
    rope_factor: Annotated[Positive, WEIGHTS] = 1.0
    """Slows the rotary frequencies, for a longer context."""
    rope_original_context: Annotated[Count | None, WEIGHTS] = None
    """With it, only the low frequencies are slowed, as in Llama 3."""
    norm: Annotated[Literal["layer", "rms"], WEIGHTS] = "layer"
    """LayerNorm or RMSNorm."""
    activation: Annotated[Literal["gelu_tanh", "gelu", "silu", "relu", "relu2"], WEIGHTS] = (
        "gelu_tanh"
    )
    """The MLP's nonlinearity."""
    gated_mlp: Annotated[bool, WEIGHTS] = False
    """Multiplies the activation by a second projection."""
    qk_norm: Annotated[bool, WEIGHTS] = False
    """Applies RMSNorm to queries and keys."""
    use_bias: Annotated[bool, WEIGHTS] = False
    """Gives linear layers and norms a bias."""
    tie_embeddings: Annotated[bool, WEIGHTS] = True
    """Uses the embedding as the output projection too."""
    sliding_window: Annotated[Count | None, WEIGHTS] = None
    """How many tokens back a token sees, itself included."""
    num_experts: Annotated[Natural, WEIGHTS] = 0
    """Above 0, each MLP is a mixture of this many experts."""
    experts_per_token: Annotated[Count, WEIGHTS] = 2
    """How many experts each token takes."""
    normalize_gates: Annotated[bool, WEIGHTS] = True
    """Scales the chosen experts' probabilities to add up to 1."""
    init_std: Positive = 0.02
    """The standard deviation of the first weights."""
    zero_init_outputs: bool = False
    """Starts the projections into the residual stream at zero."""

    def architecture(self) -> fdl.Config:
        rope = fdl.Config(Rope, self.rope_theta, self.rope_factor, self.rope_original_context)
        return fdl.Config(
            Architecture,
            vocab_size=fdl.Config(assets.vocabulary_size, self.tokenizer_config(), self.vocab_size),
            context=self.seq_len or 1024,
            rope=rope if self.positions == "rope" else None,
            biases=("qkv", "out", "mlp", "norm") if self.use_bias else (),
            **{name: getattr(self, name) or 0 for name in ("num_kv_heads", "head_dim", "mlp_dim")},
            **{name: getattr(self, name) for name in _ARCHITECTURE_KNOBS},
        )

    def task(self) -> fdl.Config:
        task = super().task()
        task.model.config.init_std = self.init_std
        task.model.config.zero_init_outputs = self.zero_init_outputs
        return task

    def skip_downloads(self) -> None:
        if self.vocab_size and not (self.chat_template or self.add_tokens):
            self.inherit("tokenizer", None)


class LlamaBlocks(FromScratch):
    """The same, with Llama's blocks as the default."""

    positions = "rope"
    norm = "rms"
    activation = "silu"
    gated_mlp = True


_ARCHITECTURE_KNOBS = (
    "num_layers",
    "num_heads",
    "model_dim",
    "norm",
    "activation",
    "gated_mlp",
    "qk_norm",
    "tie_embeddings",
    "sliding_window",
    "num_experts",
    "experts_per_token",
    "normalize_gates",
    "logit_softcap",
)
