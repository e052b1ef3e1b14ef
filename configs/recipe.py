"""The knobs that the built-in experiments share: the optimizer's, and where data comes from."""

from typing import Annotated, Any, Literal

import fiddle as fdl

from ..trainer.config.experiment import Experiment
from ..trainer.config.knobs import Role
from ..trainer.config.values import Count, Fraction, Natural, NonNegative, Range
from ..trainer.core.errors import UserError
from ..trainer.data.io.sources import Source
from ..trainer.kernels import target
from ..trainer.tasks.learner import Learner


class Recipe(Experiment):
    """An experiment with the built-in learner and data sources."""

    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Role.DTYPE] = "auto"
    """The dtype of matmuls. auto is bfloat16 where the hardware has it."""
    dropout: Fraction = 0.0
    """The rate on the embedding and on each block's two outputs."""
    columns: Annotated[dict[str, str], Role.DATA] = {}
    """Maps a file's column names to fields, as in {question: prompt}."""
    row_template: Annotated[dict[str, str], Role.DATA] = {}
    """Makes fields from format strings over the columns, as in {prompt: 'Q: {question}'}."""
    eval_fraction: Annotated[Annotated[float, Range(above=0, below=1)] | None, Role.DATA] = None
    """The share of `train_files` that is held out and evaluated on."""

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = "adamw"
    """The rule by which gradients become updates."""
    learning_rate: NonNegative = 1e-3
    """The rate at its peak."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """How the rate falls after the warm-up. wsd holds it, and then decays linearly."""
    warmup_steps: Natural = 100
    """Steps over which the rate rises to its peak."""
    decay_steps: Count | None = None
    """The length of the final decay, before which the rate is constant."""
    final_lr_fraction: Annotated[float, Range(0, 1)] = 0.1
    """The share of the peak rate at which the decay ends."""
    weight_decay: NonNegative = 0.1
    """Decoupled, and on matrices only."""
    beta1: Fraction = 0.9
    """The momentum."""
    beta2: Fraction = 0.99
    """How slowly Adam's average of squared gradients moves."""
    clip_norm: NonNegative | None = 1.0
    """The largest norm of the whole gradient. None turns clipping off."""
    ema_decay: Fraction = 0.0
    """Above 0, keeps a moving average of the weights with this decay."""
    freeze: str | list[str] = []
    """Patterns of the weights that are not trained."""
    layer_stats: bool = False
    """Logs the norms of each layer's gradient, weights and update."""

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
            row_template=self.row_template,
            eval_fraction=self.eval_fraction if knob == "train_files" else None,
            tfds_data_dir=self.tfds_data_dir,
            tfds_download=self.tfds_download,
            assets=self.assets,
        )

    def evaluation_sources(self, name: str) -> dict[str, fdl.Config]:
        """What `eval_files` and `eval_fraction` name. A single set is called `name`."""
        files, source = self.eval_files, self.source("eval_files")  # type: ignore[attr-defined]
        held_out = fdl.copy_with(self.source("train_files"), is_held_out=True)
        sources = {name: held_out} if self.eval_fraction else {}
        if isinstance(files, dict):
            if sources.keys() & files.keys():
                raise UserError(
                    f"eval_fraction makes the set '{name}'. Give that in eval_files another name."
                )
            return sources | {key: fdl.copy_with(source, files=own) for key, own in files.items()}
        if files and sources and self.overridden() >= {"eval_files", "eval_fraction"}:
            raise UserError(
                "eval_files and eval_fraction are both set. Leave one out, or name the set, as in "
                "eval_files={test: FILE}."
            )
        is_chosen = files and (not sources or files != type(self)().eval_files)  # type: ignore[attr-defined]
        return {name: source} if is_chosen else sources


EvalFiles = Annotated[str | list[str] | dict[str, str | list[str]] | None, Role.PATH]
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
    "decay_steps",
    "layer_stats",
)


def as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
