"""Chooses the microbatches and the remat with which a step fits its devices."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ..backends.base import Backend, bytes_on_a_device
from ..core import trees
from ..core.arithmetic import cdiv
from ..core.console import format_bytes
from ..core.errors import RunError
from ..core.protocols import Batch, ChoosesMicrobatches, EstimatesMemory, Load, Tree
from ..kernels import target
from ..tasks.task import Task, TrainState

_SHARE_TO_FILL = 0.87  # The estimate may be 15% off.
_ENOUGH_TOKENS = 4096  # With fewer on a device, compute no longer hides the weights' collectives.
_AMPLE_TOKENS = 65_536  # More would take memory and gain no speed.


class Workload(NamedTuple):
    """A task on a backend, with its abstract weights and all that it holds between steps."""

    task: Task
    backend: Backend
    weights: Tree
    state: TrainState | Tree
    companions: Tree = None
    is_sparse: bool = False
    """Whether most batches end in empty rows. Small microbatches let a step skip more of those."""


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """The microbatches and the remat policy of a step, and the memory that it then needs."""

    model: Any
    microbatches: int
    rows: int
    """On a device, in one microbatch."""
    remat: str | None = None
    memory: dict[str, int] = dataclasses.field(default_factory=dict)
    """Estimated bytes on an accelerator, by their use."""

    @property
    def total(self) -> int:
        return sum(self.memory.values())

    def describe(self, room: int) -> str:
        return (
            f"Each step: microbatches={self.microbatches} of {self.rows} rows on a device, and "
            f"remat={self.remat}. That takes about {format_bytes(self.total)} of "
            f"{format_bytes(room)}."
        )


def choose_plan(work: Workload, row: Callable[[], Batch], rows: int, asked: int | None) -> StepPlan:
    """`rows` is a device's share of a batch, and `asked` the user's number of microbatches."""
    model = work.task.model
    counts = [asked] if asked else [n for n in range(1, rows + 1) if rows % n == 0]
    if not target.current().is_cpu and isinstance(model, EstimatesMemory):
        return _fitting(work, row(), rows, counts)
    if not asked and isinstance(model, ChoosesMicrobatches):
        at_once = model.rows_at_once(row()) or rows
        counts = [n for n in counts if rows // n <= at_once]
    return StepPlan(model, counts[0], cdiv(rows, counts[0]))


def _fitting(work: Workload, row: Batch, rows: int, counts: list[int]) -> StepPlan:
    """The least recomputation that leaves microbatches large enough to be fast, and then the
    fewest microbatches. If nothing fits, the smallest plan."""
    task, backend, sizes = work.task, work.backend, work.backend.sizes
    named = trees.flatten(work.weights)
    trained = task.trainable(named) if isinstance(work.state, TrainState) else ()
    numbers = [
        sum(math.prod(named[n].sharding.shard_shape(named[n].shape)) for n in names)
        for names in (named, trained)
    ]
    held = bytes_on_a_device(getattr(work.state, "params", work.state))
    state = {"weights": held, "optimizer": bytes_on_a_device(work.state) - held}
    state |= {"companions": bytes_on_a_device(work.companions)} if work.companions else {}

    def plan(remat: str, model: EstimatesMemory, count: int) -> StepPlan:
        each = cdiv(rows, count)
        load = Load(each, count, sizes, numbers[0], numbers[1], task.frozen_dtype != "auto")
        return StepPlan(model, count, each, remat, state | model.step_bytes(row, load))

    def rows_with(tokens: int) -> int:
        """A pipeline also needs several rows for each stage."""
        wanted = cdiv(tokens * sizes["tensor"] * sizes["sequence"], row["inputs"].shape[1])
        return max(wanted, 4 * sizes["stage"]) if sizes["stage"] > 1 else wanted

    enough = rows_with(_ENOUGH_TOKENS)
    most = enough if work.is_sparse else rows_with(_AMPLE_TOKENS)
    counts = [n for n in counts if cdiv(rows, n) <= most] or counts[-1:]
    choices = task.model.remat_choices().items()
    plans = [plan(remat, model, count) for remat, model in choices for count in counts]
    fitting = [each for each in plans if each.total <= _SHARE_TO_FILL * backend.memory]
    if not fitting:
        return min(plans, key=lambda each: each.total)
    return max(fitting, key=lambda each: min(each.rows, enough))


@contextlib.contextmanager
def explained_exhaustion() -> Iterator[None]:
    """Turns XLA's report of a full device into advice."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"A device ran out of memory: {str(error).splitlines()[0]:.200}\n"
            "To train in less: more microbatches, remat=full, a shorter seq_len, a mesh with a "
            "larger fsdp axis, or lora_rank with frozen_dtype. To decode in less: fewer num_pages "
            "or prefill_tokens, or int8 for weight_dtype and kv_cache_dtype. --mode=inspect "
            "--compile shows what a step takes."
        ) from None
