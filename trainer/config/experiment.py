"""The base class of experiments, with the knobs that the loops themselves read."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..core.errors import UserError
from ..core.hook import Hook
from ..core.protocols import Assets
from .knobs import Knobs, Role
from .values import Count, Natural, Seed

if TYPE_CHECKING:
    import fiddle as fdl
    import optax


class Experiment(Knobs):
    """Typed knobs, and the methods that turn them into Fiddle configs."""

    num_train_steps: Natural = 1000
    batch_size: Count = 16
    microbatches: Count | None = None
    seed: Annotated[Seed, Role.RUN] = 1234
    max_skipped_steps: Count = 10
    mesh: Annotated[dict[str, int] | None, Role.LOCAL] = {"data": -1}
    dcn_mesh: Annotated[dict[str, Count] | None, Role.LOCAL] = None

    save_interval_steps: Count = 1000
    save_max_to_keep: Count | None = 10
    save_keep_interval_duration: str | int | None = "12h"
    summary_interval_steps: Count = 100
    eval_interval_steps: Count = 500
    decode_interval_steps: Count | None = None

    best_metric: str = "loss"
    best_mode: Literal["min", "max"] = "min"
    save_best: bool = False
    early_stopping_patience: Count | None = None
    use_ema: bool = True

    warm_start_dir: Annotated[str | None, Role.PATH] = None
    warm_start_rules: dict[str, str] = {}
    warm_start_skip: list[str] = []

    tfds_data_dir: Annotated[str | None, Role.PATH] = None
    tfds_download: Annotated[bool | str, Role.PATH] = False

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
