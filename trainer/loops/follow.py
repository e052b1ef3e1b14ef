"""The loop of `eval`, `decode`, `decode_once` and `infer`: checkpoints through datasets."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable

from ..checkpoints import format
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..core import console, files
from ..core.errors import RunError, UserError
from ..core.protocols import Record
from ..distributed import processes
from ..distributed.watchdog import watched
from ..job.finder import CheckpointFinder
from ..job.folder import Job, Launch
from ..job.passes import Pass
from ..job.resolve import model_digest, resolve
from ..job.session import Session, Weights, split_datasets


class Sessions:
    """The session for each checkpoint. Steps share one for as long as their model is the same."""

    def __init__(self, experiment: Experiment, launch: Launch, *roles: str) -> None:
        self._experiment, self._launch, self._roles = experiment, launch, roles
        self._last: tuple[str, Session] | None = None

    def of(self, checkpoint: Checkpoint | None, latest: format.Manifest | None) -> Session:
        """Without a checkpoint, it is that of the pretrained weights."""
        digest = model_digest(self._experiment, checkpoint) if checkpoint else ""
        if self._last is None or self._last[0] != digest:
            experiment = resolve(self._experiment, checkpoint, training=False, latest=latest)
            self._last = digest, Session(experiment, self._launch.runtime, self._roles)
        if checkpoint is None and self._last[1].task.pretrained is None:
            raise CheckpointFinder(self._launch).missing([])
        return self._last[1]


def open_weights(
    experiment: Experiment,
    launch: Launch,
    dtype: str | None = None,
    sessions: Sessions | None = None,
    for_engine: bool = False,
) -> tuple[Session, Weights]:
    """The named step; otherwise the best, if the job kept one, or the newest."""
    finder = CheckpointFinder(launch)
    with finder.held():
        checkpoint, latest = _choose(experiment, launch, finder, prefer_best=True)
        session = (sessions or Sessions(experiment, launch)).of(checkpoint, latest)
        return session, session.weights(checkpoint, dtype, for_engine)


def run_passes(
    experiment: Experiment,
    launch: Launch,
    role: str,
    make_passes: Callable[[Session, Launch], list[Pass]],
    once: bool,
) -> dict[str, list[Record]]:
    """Returns each dataset's rows of metrics."""
    finder, sessions = CheckpointFinder(launch), Sessions(experiment, launch, role)
    follows = not (once or finder.asked is not None or _uses_pretrained(experiment, launch, finder))
    writer = dataclasses.replace(launch, job=_results_folder(launch, finder))
    passes: list[Pass] = []
    rows: dict[int, dict[str, Record]] = {}
    damaged = []
    with contextlib.ExitStack() as stack:
        steps = stack.enter_context(contextlib.closing(finder.follow()))
        first = next(steps) if follows else None
        hold = stack.enter_context(contextlib.ExitStack())
        hold.enter_context(finder.held())
        chosen, latest = _choose(experiment, launch, finder, prefer_best=once)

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
                weights = session.weights(checkpoint, for_engine=all(p.uses_engine for p in passes))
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
                    take(finder.open(step, verify=False))
                except format.Damaged as damage:
                    if step in finder.steps():  # Otherwise the trainer has just pruned it.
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


def _results_folder(launch: Launch, finder: CheckpointFinder) -> Job:
    """A job that trains keeps the results of another job's checkpoints apart from its own."""
    job = launch.job

    def trains() -> bool:
        return job.training_finished() is not None or bool(format.list_steps(job.checkpoints))

    if finder.root == job.checkpoints or not processes.on_leader(trains):
        return job
    apart = Job(
        job.folder / "others" / f"{finder.job.folder.name}-{files.digest(str(finder.root))[:8]}"
    )
    console.say(f"{job.folder} has checkpoints of its own, so these results go to {apart.folder}")
    return apart


def _uses_pretrained(experiment: Experiment, launch: Launch, finder: CheckpointFinder) -> bool:
    """An experiment with no training set takes its pretrained weights as step 0."""
    is_asked = launch.restore_checkpoint_dir or finder.asked not in (None, 0, "latest")
    return not (is_asked or split_datasets(experiment)[0] or finder.steps())


def _choose(
    experiment: Experiment, launch: Launch, finder: CheckpointFinder, prefer_best: bool
) -> tuple[Checkpoint | None, format.Manifest | None]:
    if _uses_pretrained(experiment, launch, finder):
        return None, None
    return finder.choose(prefer_best)
