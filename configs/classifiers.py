"""The knobs of models that give a text a label or a reward."""

from typing import Annotated, ClassVar

import fiddle as fdl

from ..trainer.config.knobs import Role
from ..trainer.data.text.labelled import LabelledTexts
from ..trainer.data.text.pairs import RewardPairs
from ..trainer.hub import classifiers
from ..trainer.layers.pooling import POOLING
from ..trainer.models.classifier import ADDED, classifier_of
from ..trainer.tasks.classification import Classification
from ..trainer.tasks.preference import BradleyTerry
from .post_training import Grouped


class _WithHead(Grouped):
    """Goes before `hf.Finetune` in a class's bases."""

    pretrained_kinds: ClassVar[tuple[str, ...]] = ("a decoder", "an encoder")

    def label_names(self) -> fdl.Config | tuple[str, ...]:
        raise NotImplementedError

    def task(self) -> fdl.Config:
        task = super().task()
        fdl.update_callable(task.model, classifier_of(fdl.get_callable(task.model)))
        task.model.labels = task.pretrained.labels = self.label_names()
        task.model.pad_id = self._pad_id
        del task.model.config.pooling
        task.learner.freeze = [pattern for pattern in task.learner.freeze if pattern != POOLING]
        if task.learner.train_only:
            task.learner.train_also += [ADDED]
        return task

    def decoder_datasets(self) -> list[fdl.Config]:
        return []

    @property
    def _pad_id(self) -> fdl.Config:
        return fdl.Config(classifiers.pad_id, self.weights(), self.tokenizer_config())  # type: ignore[attr-defined]


class Classifying(_WithHead):
    """Rows have a text and its label."""

    labels: Annotated[list[str | int] | None, Role.WEIGHTS] = None
    """The names of the classes. None takes the pretrained head's, or else those in the data."""

    def label_names(self) -> fdl.Config:
        sources = self.weights(), self.source("train_files"), self.assets  # type: ignore[attr-defined]
        return fdl.Config(classifiers.label_names, self.labels, *sources)

    def objective(self) -> fdl.Config:
        return fdl.Config(Classification)

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        config = super().text_dataset(name, knob, is_training)
        fdl.update_callable(config, LabelledTexts)
        config.labels, config.pad_id = self.label_names(), self._pad_id
        return config


class RewardModelling(_WithHead):
    """Rows have a prompt, a chosen answer and a rejected one."""

    def label_names(self) -> tuple[str, ...]:
        return ("reward",)

    def objective(self) -> fdl.Config:
        return fdl.Config(BradleyTerry)

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        config = super().text_dataset(name, knob, is_training)
        fdl.update_callable(config, RewardPairs)
        config.pad_id = self._pad_id
        return config
