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
from .language_model import LanguageModel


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
            task.learner.learning_rate = (
                5e-4 if task.model.config.lora_rank else 1e-2 if self.prefix_length else 3e-5
            )
        return task


@register
class Pretrained(Finetune):
    """Evaluates, decodes or exports the hub name or folder in `pretrained`. No training set."""

    def datasets(self) -> list[fdl.Config]:
        return [config for config in super().datasets() if not config.is_training]
