"""The loop of `eval`, `decode`, `decode_once` and `infer`: checkpoints through datasets."""

import contextlib
import itertools
from collections.abc import Callable

from ..backends import processes
from ..checkpoints.format import Damaged
from ..checkpoints.reader import Checkpoint
from ..core import console
from ..core.contracts import Record
from ..core.errors import RunError, UserError
from .experiment import Experiment
from .inherit import inherit
from .job import Job, Launch
from .passes import Pass
from .session import Session, Weights, split_datasets
from .shelf import Shelf
from .watchdog import watched


def open_weights(
    experiment: Experiment, launch: Launch, dtype: str | None = None
) -> tuple[Session, Weights]:
    """The newest checkpoint, or the named one."""
    shelf = Shelf(launch)
    with shelf.held():
        session, checkpoint = _open_newest(experiment, launch, shelf)
        return session, session.weights(checkpoint, dtype)


def run_passes(
    experiment: Experiment,
    launch: Launch,
    role: str,
    make_passes: Callable[[Session, Job], list[Pass]],
    once: bool,
) -> dict[str, list[Record]]:
    """Returns each dataset's rows of metrics."""
    shelf = Shelf(launch)
    once = once or shelf.named_step is not None or _uses_pretrained(experiment, launch, shelf)
    rows: dict[int, list[Record]] = {}
    damaged = []
    with contextlib.ExitStack() as stack:
        steps = stack.enter_context(contextlib.closing(shelf.follow()))
        first = None if once else next(steps)
        hold = stack.enter_context(contextlib.ExitStack())
        hold.enter_context(shelf.held())
        # The newest checkpoint has the user's latest overrides.
        session, newest = _open_newest(experiment, launch, shelf, role)
        passes = make_passes(session, launch.job)
        console.say(session.describe())

        def take(checkpoint: Checkpoint | None) -> None:
            step, source = session.identify(checkpoint)
            earlier = [each.earlier_result(step, source) for each in passes]
            if not all(earlier):
                if checkpoint and checkpoint is not newest:
                    checkpoint.verify(processes.exchange)
                weights = session.weights(checkpoint)
                launch.job.create()
            hold.close()
            with watched(launch.runtime, lambda: f"{role} of step {step}"):
                rows[step] = [
                    row or each.run(weights) for each, row in zip(passes, earlier, strict=True)
                ]
            for each, row in zip(passes, earlier, strict=True):
                if row:
                    each.show(row)

        if first is None:
            take(newest)
        else:
            for step in itertools.chain([first], steps):
                try:
                    take(shelf.open(step, verify=False))
                except Damaged as damage:
                    if step in shelf.steps():  # Otherwise the trainer has just pruned it.
                        console.say(f"{damage} Skipping it.")
                        damaged.append(step)

    if damaged:
        raise RunError(f"Skipped the damaged steps {damaged}; the others are done.")
    last = rows[max(rows)]
    if refused := sum(row.get("refused", 0) for row in last):
        raise UserError(
            f"{refused} of {sum(row['rows'] for row in last)} requests were refused; "
            "their rows have an 'error'. The others are done."
        )
    return {each.dataset: [rows[step][n] for step in sorted(rows)] for n, each in enumerate(passes)}


def _uses_pretrained(experiment: Experiment, launch: Launch, shelf: Shelf) -> bool:
    """An experiment with no training set takes its pretrained weights as step 0."""
    if launch.restore_checkpoint_dir or shelf.named_step or split_datasets(experiment)[0]:
        return False
    return not shelf.steps()


def _open_newest(
    experiment: Experiment, launch: Launch, shelf: Shelf, *roles: str
) -> tuple[Session, Checkpoint | None]:
    checkpoint = None if _uses_pretrained(experiment, launch, shelf) else shelf.newest()
    if checkpoint:
        inherit(experiment, checkpoint, training=False)
    session = Session(experiment, launch.runtime, roles)
    if checkpoint is None and session.task.pretrained is None:
        raise shelf.missing([])
    return session, checkpoint
