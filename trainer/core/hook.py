"""Code that runs around the steps of training."""

from collections.abc import Mapping
from typing import Any


class Hook:
    """Override any of these, and return an instance from an experiment's `hooks()`.

    Every process calls them, at the same points. Yours run before the built-in ones, which log,
    save and evaluate. A `state` is valid only during the call: the next step reuses its memory.
    """

    runs_after_a_failure = False
    """Whether `after_step` is still called when an earlier hook has raised."""

    def before_training(self, trainer: Any) -> None:
        """Once for each launch, also when it resumes. `trainer` is a `meshloop.Trainer`."""

    def before_step(self, step: int, state: Any) -> None:
        """`step` is the one about to be taken, counting from 1."""

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Any) -> Any:
        """Reading `metrics` waits for the devices. To change the state, return a new one."""

    def after_evaluation(self, step: int, dataset: str, metrics: Mapping[str, Any]) -> None:
        """For each evaluation set, when training evaluates."""

    def after_training(self, step: int, state: Any) -> None:
        """Once training has finished and is saved; not when it is stopped or fails."""

    def close(self) -> None:
        """However the launch ends."""
