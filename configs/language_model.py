"""The base classes of the built-in language models: their knobs, and the configs that follow."""

from typing import Annotated, Any, ClassVar, Literal

import fiddle as fdl

from ..trainer.config.knobs import Files, Role
from ..trainer.config.values import Count, Natural, NonNegative, Positive, Texts
from ..trainer.core.errors import UserError
from ..trainer.data.text.dataset import TextDataset
from ..trainer.data.text.prompts import PromptSet
from ..trainer.hub import assets
from ..trainer.inference.settings import EngineSettings, Sampling
from ..trainer.job.session import build
from ..trainer.kernels import target
from ..trainer.layers.rope import Rope
from ..trainer.models import lora
from ..trainer.models.config import LORA_TARGETS, Architecture, DecoderConfig, block_config
from ..trainer.models.decoder import Decoder
from ..trainer.tasks.task import Task
from .recipe import Recipe, as_list

WEIGHTS = Role.WEIGHTS


class LanguageModel(Recipe, Sampling, EngineSettings):
    """The decoder on text. Subclasses say where its architecture comes from."""

    train_files: Annotated[str | list[str] | dict[str, Positive] | None, Role.PATH, Role.DATA] = (
        None
    )
    eval_files: Files = None
    decode_files: Files = None
    prompts: Texts = []
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] = "uint16"
    packing: bool = True
    seq_len: Annotated[Count | None, Role.KEPT] = None
    tokenizer: Annotated[str | None, WEIGHTS, Role.FOLDER] = "byte"
    add_bos: Annotated[bool | None, WEIGHTS] = None

    matmul_precision: Literal["default", "int8", "fp8"] = "default"
    frozen_dtype: Annotated[Literal["auto", "int8", "int4"], WEIGHTS] = "auto"
    remat: Literal["auto", "none", "dots", "full"] = "auto"
    scan_layers: bool | None = None
    pipeline_microbatches: Count | None = None
    balance_loss_weight: NonNegative = 0.01
    lora_rank: Annotated[Natural, WEIGHTS] = 0
    lora_alpha: Annotated[Positive | None, WEIGHTS] = None
    lora_targets: Annotated[list[str], WEIGHTS] = list(LORA_TARGETS)
    prefix_length: Annotated[Natural, WEIGHTS] = 0
    train_also: str | list[str] = []
    train_new_weights: Annotated[bool, Role.KEPT] = True
    logit_softcap: Annotated[Positive | None, WEIGHTS] = None
    z_loss: NonNegative = 0.0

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
        return block_config(self.arch)

    def tokenizer_config(self) -> fdl.Config | None:
        if self.tokenizer is None:
            return None
        sources = [
            self.source("train_files"),
            *([self.source("eval_files")] if self.eval_files else []),
        ]
        return fdl.Config(assets.load_tokenizer, self.tokenizer, self.assets, sources, self.add_bos)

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
            lora_rank=self.lora_rank,
            lora_alpha=self.lora_alpha,
            lora_targets=self.lora_targets,
            prefix_length=self.prefix_length,
        )
        learner = self.learner()
        learner.train_only = lora.ADAPTER if self.lora_rank or self.prefix_length else None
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
        return [
            training,
            *([self.text_dataset("validation", "eval_files")] if self.eval_files else []),
        ]

    def decoder_datasets(self) -> list[fdl.Config]:
        if self.decode_files and self.prompts and self.overridden() >= {"prompts", "decode_files"}:
            raise UserError("prompts and decode_files are both set. Leave one out.")
        source = self.source("decode_files")
        return [fdl.Config(PromptSet, name="prompts", source=source, prompts=as_list(self.prompts))]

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
    num_heads: Annotated[Count, WEIGHTS] = 4
    model_dim: Annotated[Count, WEIGHTS] = 128
    vocab_size: Annotated[Count | None, WEIGHTS] = None
    num_kv_heads: Annotated[Count | None, WEIGHTS] = None
    head_dim: Annotated[Count | None, WEIGHTS] = None
    mlp_dim: Annotated[Count | None, WEIGHTS] = None
    positions: Annotated[Literal["learned", "rope"], WEIGHTS] = "learned"
    rope_theta: Annotated[Positive, WEIGHTS] = 10_000.0
    rope_factor: Annotated[Positive, WEIGHTS] = 1.0
    rope_original_context: Annotated[Count | None, WEIGHTS] = None
    norm: Annotated[Literal["layer", "rms"], WEIGHTS] = "layer"
    activation: Annotated[Literal["gelu_tanh", "gelu", "silu", "relu", "relu2"], WEIGHTS] = (
        "gelu_tanh"
    )
    gated_mlp: Annotated[bool, WEIGHTS] = False
    qk_norm: Annotated[bool, WEIGHTS] = False
    use_bias: Annotated[bool, WEIGHTS] = False
    tie_embeddings: Annotated[bool, WEIGHTS] = True
    sliding_window: Annotated[Count | None, WEIGHTS] = None
    num_experts: Annotated[Natural, WEIGHTS] = 0
    experts_per_token: Annotated[Count, WEIGHTS] = 2
    normalize_gates: Annotated[bool, WEIGHTS] = True
    init_std: Positive = 0.02
    zero_init_outputs: bool = False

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
        if self.vocab_size:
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
