"""Published models, from the Hugging Face hub or a folder."""

from typing import Annotated, Any, ClassVar

import fiddle as fdl

from ..registry import register
from ..trainer.config.knobs import Role
from ..trainer.config.values import NonNegative, Range
from ..trainer.core.errors import UserError
from ..trainer.data.text.embedding import EmbeddedText
from ..trainer.data.text.masked import MaskedText
from ..trainer.data.text.source_target import SourcesAndTargets
from ..trainer.hub import assets
from ..trainer.hub.load import HubWeights
from ..trainer.layers.pooling import POOLING
from ..trainer.models.config import Architecture
from ..trainer.models.encoder import Encoder
from ..trainer.models.encoder_decoder import EncoderDecoder, EncoderDecoderArchitecture
from ..trainer.tasks.target_prediction import TargetPrediction
from .classifiers import Classifying, RewardModelling
from .language_model import LanguageModel
from .post_training import Distilling, PreferenceTuning, RewardTuning, WithObjective


@register
class Finetune(LanguageModel):
    """Fine-tunes `pretrained` on train_files: whole, or with lora_rank or prefix_length."""

    pretrained: Annotated[str | None, Role.WEIGHTS, Role.FOLDER] = None
    """A hub name or a folder, with a whole model or a PEFT adapter."""
    tokenizer = None
    learning_rate: NonNegative | None = None  # type: ignore[assignment]
    """The rate at its peak. None is 3e-5, or 5e-4 with LoRA and 1e-2 with a prefix."""
    mask_fraction: Annotated[float, Range(above=0, most=1), Role.DATA] = 0.15
    """The share of tokens that an encoder is to predict."""

    pretrained_kinds: ClassVar[tuple[str, ...]] = ("a decoder", "an encoder", "an encoder-decoder")

    batch_size = 8
    num_train_steps = 1000
    warmup_steps = 10
    weight_decay = 0.0
    save_interval_steps = 250
    save_max_to_keep = 3
    summary_interval_steps = 10
    eval_interval_steps = 250

    def weights(self) -> fdl.Config:
        skip = [] if self.warm_start_dir else self.warm_start_skip
        return fdl.Config(assets.pretrained_weights, self.pretrained, self.assets, skip)

    def architecture(self) -> fdl.Config:
        return fdl.Config(assets.pretrained_architecture, self.weights(), self.logit_softcap)

    @property
    def arch(self) -> Architecture:
        """It reads the model's config.json, unless a checkpoint has supplied that."""
        return assets.pretrained_architecture(self._source, self.logit_softcap)

    @property
    def _source(self) -> HubWeights:
        return assets.pretrained_weights(self.pretrained, self.assets)

    @property
    def _lora(self) -> dict[str, Any]:
        """An adapter brings its own settings."""
        own, given = super()._lora, assets.adapter_settings(self._source, self.assets)
        for name, value in given.items():
            if own[name] not in (getattr(Finetune, name), value):
                raise UserError(
                    f"{self.pretrained} is an adapter with {name}={value}, which cannot change. To "
                    "train another on top of it, merge it first with --mode=export."
                )
        return given or own

    def _standard_block(self, index: int) -> fdl.Config:
        return self._source.family.block_config(self.arch, index)

    def tokenizer_config(self) -> fdl.Config | None:
        if self.tokenizer:
            config = super().tokenizer_config()
            return config and fdl.copy_with(config, model=self._source.name)
        return fdl.Config(
            assets.pretrained_tokenizer, self.weights(), self.assets, self._tokenizer_changes
        )

    @property
    def _kind(self) -> str:
        model = self._source.family.decoder
        kinds = {Encoder: "an encoder", EncoderDecoder: "an encoder-decoder"}
        kind = next((name for base, name in kinds.items() if issubclass(model, base)), "a decoder")
        if kind not in self.pretrained_kinds:
            raise UserError(
                f"{self.pretrained} is {kind}, and {self.qualified_name()} takes "
                f"{' or '.join(self.pretrained_kinds)}."
            )
        return kind

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        """Its class follows from the model, which a checkpoint may yet supply."""
        config = super().text_dataset(name, knob, is_training)
        if isinstance(self, WithObjective) or not self._is_frozen:
            return config
        kind = self._kind
        if isinstance(arch := self.arch, EncoderDecoderArchitecture):
            if self.token_dtype != Finetune.token_dtype:
                raise UserError("token_dtype has no effect: an encoder-decoder takes rows of text.")
            del config.vocab_size, config.token_dtype
            fdl.update_callable(config, SourcesAndTargets)
            config.start_token = arch.start_token
        elif kind == "an encoder" or self._source.sentence_modules:
            fdl.update_callable(config, MaskedText if kind == "an encoder" else EmbeddedText)
            sources = self.weights(), self._fitted_arch, self.seq_len
            config.settings = fdl.Config(assets.text_settings, *sources)
            if kind == "an encoder":
                config.mask_fraction = self.mask_fraction
        return config

    def task(self) -> fdl.Config:
        task, kind = super().task(), self._kind
        has_masks = kind == "an encoder" and not isinstance(self, WithObjective)
        if self.mask_fraction != Finetune.mask_fraction and not has_masks:
            raise UserError("mask_fraction has no effect: only an encoder's own loss masks tokens.")
        if kind == "an encoder-decoder":
            if self.prefix_length:
                raise UserError("prefix_length is not implemented for an encoder-decoder.")
            task.objective = fdl.Config(TargetPrediction)
        task.model.config.pooling = fdl.Config(assets.pooling_of, self.weights())
        if (modules := self._source.sentence_modules) and modules.tensors():
            task.learner.freeze += [POOLING]
        task.pretrained = fdl.copy_with(self.weights(), tokenizer=self.tokenizer_config())
        fdl.update_callable(task.model, self._source.family.decoder)
        if self.learning_rate is None:
            has_lora = task.model.config.lora_rank
            rate = self._usual_rates[0 if has_lora else 1 if self.prefix_length else 2]
            task.learner.learning_rate = rate
        return task

    @property
    def _usual_rates(self) -> tuple[float, float, float]:
        """With LoRA, with a prefix, and for the whole model."""
        return 5e-4, 1e-2, 3e-5


@register
class Pretrained(Finetune):
    """Evaluates, decodes or exports the hub name or folder in `pretrained`. No training set."""

    def datasets(self) -> list[fdl.Config]:
        return [config for config in super().datasets() if not config.is_training]


@register
class DPO(PreferenceTuning, Finetune):
    """Tunes `pretrained` to prefer each row's chosen answer to its rejected one."""

    learning_rate: NonNegative | None = None
    """The rate at its peak. None is 0.005 over the model's width, or 1e-4 with LoRA."""
    num_epochs = 1

    @property
    def _usual_rates(self) -> tuple[float, float, float]:
        return 1e-4, 1e-3, 0.005 / self.arch.model_dim


@register
class GRPO(RewardTuning, Finetune):
    """Tunes `pretrained` toward the answers of its own that get the higher rewards."""

    learning_rate: NonNegative | None = None
    """The rate at its peak. None is 0.01 over the model's width, or 3e-4 with LoRA."""
    temperature = 1.0
    decode_slots = 256
    num_train_steps = 200
    warmup_steps = 2
    schedule = "constant"
    summary_interval_steps = 1
    save_interval_steps = 50
    eval_interval_steps = 50
    best_metric = "reward"
    best_mode = "max"

    @property
    def _usual_rates(self) -> tuple[float, float, float]:
        return 3e-4, 1e-3, 0.01 / self.arch.model_dim


@register
class Distill(Distilling, Finetune):
    """Tunes `pretrained`, the student, to predict the text as `teacher` does."""


@register
class Classifier(Classifying, Finetune):
    """Tunes `pretrained` to give each text its label."""

    batch_size = 16
    num_epochs = 3


@register
class RewardModel(RewardModelling, Finetune):
    """Tunes `pretrained` to give each row's chosen answer a higher reward than its rejected one."""

    num_epochs = 1
