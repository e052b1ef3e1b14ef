"""The loop of `eval`, `decode`, `decode_once` and `infer`: checkpoints through datasets."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable

from ..backends import processes
from ..checkpoints import format
from ..checkpoints.reader import Checkpoint
from ..core import console, files
from ..core.contracts import Record
from ..core.errors import RunError, UserError
from .experiment import Experiment
from .inherit import inherit, model_digest, settle_dtype
from .job import Job, Launch
from .passes import Pass
from .session import Session, Weights, build, split_datasets
from .shelf import Shelf
from .watchdog import watched


class Sessions:
    """The session for each checkpoint. Steps share one for as long as their model is the same."""

    def __init__(self, experiment: Experiment, launch: Launch, *roles: str) -> None:
        self._experiment, self._launch, self._roles = experiment, launch, roles
        self._last: tuple[str, Session] | None = None

    def of(self, checkpoint: Checkpoint | None, latest: format.Manifest | None) -> Session:
        """Without a checkpoint, it is that of the pretrained weights."""
        digest = model_digest(self._experiment, checkpoint) if checkpoint else ""
        if self._last is None or self._last[0] != digest:
            experiment = copy.deepcopy(self._experiment)
            if checkpoint:
                inherit(experiment, checkpoint, training=False, latest=latest)
            settle_dtype(experiment, lambda: _is_stored_narrow(experiment))
            self._last = digest, Session(experiment, self._launch.runtime, self._roles)
        if checkpoint is None and self._last[1].task.pretrained is None:
            raise Shelf(self._launch).missing([])
        return self._last[1]


def open_weights(
    experiment: Experiment,
    launch: Launch,
    dtype: str | None = None,
    sessions: Sessions | None = None,
) -> tuple[Session, Weights]:
    """The named step; otherwise the best, if the job kept one, or the newest."""
    shelf = Shelf(launch)
    with shelf.held():
        checkpoint, latest = _choose(experiment, launch, shelf, prefer_best=True)
        session = (sessions or Sessions(experiment, launch)).of(checkpoint, latest)
        return session, session.weights(checkpoint, dtype)


def run_passes(
    experiment: Experiment,
    launch: Launch,
    role: str,
    make_passes: Callable[[Session, Launch], list[Pass]],
    once: bool,
) -> dict[str, list[Record]]:
    """Returns each dataset's rows of metrics."""
    shelf, sessions = Shelf(launch), Sessions(experiment, launch, role)
    follows = not (once or shelf.asked is not None or _uses_pretrained(experiment, launch, shelf))
    writer = dataclasses.replace(launch, job=_results_folder(launch, shelf))
    passes: list[Pass] = []
    rows: dict[int, dict[str, Record]] = {}
    damaged = []
    with contextlib.ExitStack() as stack:
        steps = stack.enter_context(contextlib.closing(shelf.follow()))
        first = next(steps) if follows else None
        hold = stack.enter_context(contextlib.ExitStack())
        hold.enter_context(shelf.held())
        chosen, latest = _choose(experiment, launch, shelf, prefer_best=once)

        def take(checkpoint: Checkpoint | None) -> None:
            if checkpoint and checkpoint is not chosen:
                checkpoint.verify(processes.exchange, only=[format.ASSETS])
            session = sessions.of(checkpoint, latest)
            if not passes or passes[0].session is not session:
                passes[:] = make_passes(session, writer)
                console.say(session.describe())
            step, source = session.identify(checkpoint)
            stored = [each.stored_result(step, source) for each in passes]
            if not all(stored):
                if checkpoint and checkpoint is not chosen:
                    checkpoint.verify(processes.exchange)
                weights = session.weights(checkpoint)
                writer.job.create()
            hold.close()
            rows[step] = {}
            with watched(launch.runtime, lambda: f"{role} of step {step}"):
                for each, row in zip(passes, stored, strict=True):
                    if row:
                        each.show_stored(row)
                    rows[step][each.dataset] = row or each.run(weights, replaces_a_rival=follows)

        if first is None:
            take(chosen)
        else:
            for step in itertools.chain([first], steps):
                try:
                    take(shelf.open(step, verify=False))
                except format.Damaged as damage:
                    if step in shelf.steps():  # Otherwise the trainer has just pruned it.
                        console.say(f"{damage} Skipping it.")
                        damaged.append(step)

    if damaged:
        raise RunError(f"Skipped the damaged steps {damaged}; the others are done.")
    last = rows[max(rows)]
    if refused := sum(row.get("refused", 0) for row in last.values()):
        raise UserError(
            f"{refused} of {sum(row['rows'] for row in last.values())} requests were refused; "
            "their rows have an 'error'. The others are done."
        )
    return {
        name: [rows[step][name] for step in sorted(rows) if name in rows[step]] for name in last
    }


def _results_folder(launch: Launch, shelf: Shelf) -> Job:
    """A job that trains keeps the results of another job's checkpoints apart from its own."""
    job = launch.job

    def trains() -> bool:
        return job.training_finished() is not None or bool(format.list_steps(job.checkpoints))

    if shelf.root == job.checkpoints or not processes.on_leader(trains):
        return job
    apart = Job(
        job.folder / "others" / f"{shelf.job.folder.name}-{files.digest(str(shelf.root))[:8]}"
    )
    console.say(f"{job.folder} has checkpoints of its own, so these results go to {apart.folder}")
    return apart


def _uses_pretrained(experiment: Experiment, launch: Launch, shelf: Shelf) -> bool:
    """An experiment with no training set takes its pretrained weights as step 0."""
    is_asked = launch.restore_checkpoint_dir or shelf.asked not in (None, 0, "latest")
    return not (is_asked or split_datasets(experiment)[0] or shelf.steps())


def _choose(
    experiment: Experiment, launch: Launch, shelf: Shelf, prefer_best: bool
) -> tuple[Checkpoint | None, format.Manifest | None]:
    if _uses_pretrained(experiment, launch, shelf):
        return None, None
    return shelf.choose(prefer_best)


def _is_stored_narrow(experiment: Experiment) -> bool:
    """Weights that are only run are never narrowed by default, since that changes results."""
    source = build(getattr(experiment.task(), "pretrained", None))
    return hasattr(source, "is_bfloat16") and source.is_bfloat16()
