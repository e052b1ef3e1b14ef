"""The knobs that the built-in experiments share: the optimizer's, and where data comes from."""

from typing import Annotated, Any, Literal

import fiddle as fdl

from ..trainer.config.experiment import Experiment
from ..trainer.config.knobs import Role
from ..trainer.config.values import Fraction, Natural, NonNegative, Range
from ..trainer.data.io.sources import Source
from ..trainer.kernels import target
from ..trainer.tasks.learner import Learner


class Recipe(Experiment):
    """An experiment with the built-in learner and data sources."""

    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Role.DTYPE] = "auto"
    dropout: Fraction = 0.0
    columns: Annotated[dict[str, str], Role.DATA] = {}

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = "adamw"
    learning_rate: NonNegative = 1e-3
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    warmup_steps: Natural = 100
    final_lr_fraction: Annotated[float, Range(0, 1)] = 0.1
    weight_decay: NonNegative = 0.1
    beta1: Fraction = 0.9
    beta2: Fraction = 0.99
    clip_norm: NonNegative | None = 1.0
    ema_decay: Fraction = 0.0
    freeze: str | list[str] = []

    def learner(self) -> fdl.Config:
        knobs = {name: getattr(self, name) for name in _LEARNER_KNOBS}
        knobs["dtype"] = fdl.Config(target.resolve_dtype, self.dtype)
        return fdl.Config(
            Learner, num_steps=self.num_train_steps, freeze=as_list(self.freeze), **knobs
        )

    def source(self, knob: str) -> fdl.Config:
        """The data that one of this experiment's knobs names."""
        return fdl.Config(
            Source,
            knob=knob,
            files=getattr(self, knob),
            columns=self.columns,
            tfds_data_dir=self.tfds_data_dir,
            tfds_download=self.tfds_download,
            assets=self.assets,
        )


_LEARNER_KNOBS = (
    "optimizer",
    "learning_rate",
    "schedule",
    "warmup_steps",
    "final_lr_fraction",
    "weight_decay",
    "beta1",
    "beta2",
    "clip_norm",
    "ema_decay",
)


def as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
