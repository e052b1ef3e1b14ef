"""Published models, from the Hugging Face hub or a folder."""

from typing import Annotated

import fiddle as fdl

from ..registry import register
from ..trainer.config.knobs import Role
from ..trainer.config.values import NonNegative
from ..trainer.hub import assets
from ..trainer.hub.load import HubWeights
from ..trainer.models.config import Architecture
from .language_model import LanguageModel


@register
class Finetune(LanguageModel):
    """Fine-tunes `pretrained` on train_files: whole, or with lora_rank or prefix_length."""

    pretrained: Annotated[str | None, Role.WEIGHTS, Role.FOLDER] = None
    tokenizer = None
    learning_rate: NonNegative | None = None  # type: ignore[assignment]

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

    def _standard_block(self, index: int) -> fdl.Config:
        return self._source.family.block_config(self.arch, index)

    def tokenizer_config(self) -> fdl.Config | None:
        if self.tokenizer:
            config = super().tokenizer_config()
            return config and fdl.copy_with(config, model=self.pretrained)
        return fdl.Config(assets.pretrained_tokenizer, self.weights(), self.assets, self.add_bos)

    def task(self) -> fdl.Config:
        task = super().task()
        task.pretrained = self.weights()
        fdl.update_callable(task.model, self._source.family.decoder)
        if self.learning_rate is None:
            task.learner.learning_rate = (
                5e-4 if self.lora_rank else 1e-2 if self.prefix_length else 3e-5
            )
        return task


@register
class Pretrained(Finetune):
    """Evaluates, decodes or exports the hub name or folder in `pretrained`. No training set."""

    def datasets(self) -> list[fdl.Config]:
        return [config for config in super().datasets() if not config.is_training]
