"""Published models, from the Hugging Face hub or a folder."""

from typing import Annotated, Any

import fiddle as fdl

from ..registry import register
from ..trainer.config.knobs import Role
from ..trainer.config.values import NonNegative
from ..trainer.core.errors import UserError
from ..trainer.hub import assets
from ..trainer.hub.load import HubWeights
from ..trainer.models.config import Architecture
from .classifiers import Classifying, RewardModelling
from .language_model import LanguageModel
from .post_training import Distilling, PreferenceTuning, RewardTuning


@register
class Finetune(LanguageModel):
    """Fine-tunes `pretrained` on train_files: whole, or with lora_rank or prefix_length."""

    pretrained: Annotated[str | None, Role.WEIGHTS, Role.FOLDER] = None
    """A hub name or a folder, with a whole model or a PEFT adapter."""
    tokenizer = None
    learning_rate: NonNegative | None = None  # type: ignore[assignment]
    """The rate at its peak. None is 3e-5, or 5e-4 with LoRA and 1e-2 with a prefix."""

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

    def task(self) -> fdl.Config:
        task = super().task()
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
