"""The base class of experiments, with the knobs that the loops themselves read."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..core.errors import UserError
from ..core.hook import Hook
from ..core.protocols import Assets
from .knobs import Knobs, Role
from .values import Count, Natural, Positive, Seed

if TYPE_CHECKING:
    import fiddle as fdl
    import optax


class Experiment(Knobs):
    """Typed knobs, and the methods that turn them into Fiddle configs."""

    num_train_steps: Natural = 1000
    """The step at which training ends."""
    num_epochs: Positive | None = None
    """How often each row is trained on, instead of `num_train_steps`. It may be a fraction."""
    batch_size: Count = 16
    """The rows of one step, on all devices together. A packed row holds several examples."""
    microbatches: Count | None = None
    """Into how many parts a step is split to save memory. None chooses it."""
    seed: Annotated[Seed, Role.RUN] = 1234
    """Decides the first weights, the order of rows, dropout and sampling."""
    max_skipped_steps: Count = 10
    """Training ends after this many steps in a row that were not finite."""
    mesh: Annotated[dict[str, int] | None, Role.LOCAL] = {"data": -1}
    """The sizes of the device mesh's axes, of which one may be -1. None uses pmap."""
    dcn_mesh: Annotated[dict[str, Count] | None, Role.LOCAL] = None
    """The part of each mesh axis that spans slices or nodes."""

    save_interval_steps: Count = 1000
    """Steps between two checkpoints."""
    save_max_to_keep: Count | None = 10
    """How many of the newest checkpoints are kept. None keeps all."""
    save_keep_interval_duration: str | int | None = "12h"
    """One older checkpoint is kept for each such time, as in 12h."""
    summary_interval_steps: Count = 100
    """Steps between two rows of training metrics."""
    eval_interval_steps: Count = 500
    """Steps between two evaluations during training."""
    decode_interval_steps: Count | None = None
    """Steps between two decodings during training. None follows evaluation."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = ["tensorboard"]
    """Where metrics go beside metrics.jsonl."""

    best_metric: str = "loss"
    """The metric of the first evaluation set that decides which step is best."""
    best_mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest `best_metric` is best."""
    save_best: bool = False
    """Saves and keeps the best step, which export and serving then use."""
    early_stopping_patience: Count | None = None
    """Training ends after this many evaluations without a better one."""
    use_ema: bool = True
    """Whether the moving average of the weights is used, where training kept one."""

    warm_start_dir: Annotated[str | None, Role.PATH] = None
    """A job or checkpoint whose weights a new run starts from, at step 0."""
    warm_start_rules: dict[str, str] = {}
    """Maps patterns over this model's weight names to the source's names."""
    warm_start_skip: list[str] = []
    """Patterns of weights that start afresh, in a warm start or a pretrained model."""

    tfds_data_dir: Annotated[str | None, Role.PATH] = None
    """Where TensorFlow Datasets are prepared."""
    tfds_download: Annotated[bool | str, Role.PATH] = False
    """Prepares a missing TFDS dataset. For MNIST it may name where the files are."""

    def task(self) -> fdl.Config:
        """The config of a `Task`."""
        raise UserError(f"{type(self).__name__} must define task().")

    def datasets(self) -> Sequence[fdl.Config]:
        """Configs of `Dataset`s: one to train on, and any number to evaluate on."""
        return []

    def decoder_datasets(self) -> Sequence[fdl.Config]:
        return []

    def learning_rate_schedule(self) -> optax.Schedule:
        """From the number of completed steps to the learning rate. By default, the learner's."""
        return self._learner().rate_at

    def gradient_transformation(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        """The optimizer, with its rate. It gets a flat map from names to gradients, already
        clipped. By default, the learner's."""
        return self._learner().transformation_for(schedule)

    def hooks(self) -> Sequence[Hook]:
        """Your own hooks. Those that log, save and evaluate always run."""
        return []

    def companions(self) -> Mapping[str, Experiment]:
        """Experiments with pretrained weights, whose frozen models the objective gets by name."""
        return {}

    def _learner(self) -> Any:
        import fiddle as fdl

        return fdl.build(self.task().learner)

    def skip_downloads(self) -> None:
        """Before `inspect`: turns off what needs files but has no bearing on any size."""

    @property
    def assets(self) -> Assets:
        """Hand this to whatever reads a tokenizer or a model's config when it is built."""
        return vars(self).setdefault("_assets", Assets())

    def use_assets(self, assets: Assets) -> None:
        self._assets = assets

    @classmethod
    def qualified_name(cls) -> str:
        return f"{cls.__module__.removeprefix('meshloop.configs.')}.{cls.__name__}"
