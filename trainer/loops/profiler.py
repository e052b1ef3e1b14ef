"""A trace of chosen training steps, for TensorBoard's profiler or Perfetto."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from ..core import console
from ..core.hook import Hook
from ..core.protocols import Tree


class Profiler(Hook):
    """The hook that starts and stops JAX's profiler."""

    def __init__(self, steps: Sequence[int], folder: epath.Path) -> None:
        """It runs from the least of `steps` through the greatest."""
        self._steps = range(min(steps), max(steps) + 1) if steps else range(0)
        self._folder, self._is_on = folder, False

    def before_step(self, step: int, state: Tree) -> None:
        if step in self._steps and not self._is_on:
            jax.block_until_ready(state)
            jax.profiler.start_trace(str(self._folder))
            self._is_on = True

    def after_step(self, step: int, metrics: Mapping[str, Any], state: Tree) -> None:
        """The trace ends here, so that the last step's save and evaluation do not fill it."""
        if self._is_on and step == self._steps[-1]:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            console.say(f"Wrote a profile to {self._folder / 'plugins/profile'}")
