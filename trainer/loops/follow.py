"""The modes that read checkpoints: which steps they take, and how they follow a live trainer."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..backends import processes
from ..checkpoints import format
from ..checkpoints.reader import Checkpoint, locate
from ..core import console
from ..core.contracts import Record
from ..core.errors import RunError, UserError
from .experiment import Experiment
from .inherit import inherit
from .job import Job, Launch
from .passes import Pass
from .session import Session, Weights, split_datasets


class Shelf:
    """The checkpoints that this launch's flags point at."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.root, self.named_step = launch.job.checkpoints, launch.restore_checkpoint_step
        if launch.restore_checkpoint_dir:
            self.root, step = locate(launch.restore_checkpoint_dir)
            if None not in (step, self.named_step) and step != self.named_step:
                raise UserError(
                    f"--restore_checkpoint_dir names step {step}, but --restore_checkpoint_step {self.named_step}."
                )
            self.named_step = self.named_step if step is None else step
        self.job = Job(self.root.parent)

    def steps(self) -> list[int]:
        return processes.on_leader(lambda: format.list_steps(self.root))

    def open(self, step: int, verify: bool = True) -> Checkpoint:
        checkpoint = Checkpoint(format.step_folder(self.root, step))
        if verify:
            checkpoint.verify(processes.exchange)
        return checkpoint

    def newest(self, on_damage: Callable[[int], None] = lambda step: None) -> Checkpoint:
        """The named step, for which nothing else will do, or the newest intact one."""
        steps = self.steps()
        if not steps or self.named_step not in (None, *steps):
            raise self.missing(steps)
        if self.named_step is not None:
            return self.open(self.named_step)
        for step in reversed(steps):
            try:
                return self.open(step)
            except format.Damaged as damage:
                console.say(f"{damage} Looking for an earlier one.")
                on_damage(step)
        raise RunError(f"Every checkpoint in {self.root} is damaged.")

    def missing(self, steps: list[int]) -> UserError:
        if steps:
            return UserError(
                f"{self.root} has no step {self.named_step}. Its steps are {steps[-20:]}."
            )
        return UserError(
            f"There is no checkpoint in {self.root}. Train first, or point --job_log_dir or "
            "--restore_checkpoint_dir at a job that has one."
        )

    def follow(self) -> Iterator[int]:
        """Every step, oldest first, as it appears, until the trainer has finished."""
        runtime, last = self._launch.runtime, -1
        if not (self.root if self._launch.restore_checkpoint_dir else self.job.folder).exists():
            raise self.missing([])

        def look() -> tuple[bool, list[int], object, float]:
            finished = self.job.training_finished()  # Before listing, so no last step slips by.
            steps = format.list_steps(self.root)
            is_copy = finished is None and bool(steps or self._launch.restore_checkpoint_dir)
            return finished or is_copy, steps, self.job.trainer_pulse(), time.monotonic()

        with contextlib.ExitStack() as stack:
            finished, steps, last_pulse, heard_at = processes.on_leader(look)
            if not finished and processes.is_leader():
                stack.enter_context(self.job.followed(lambda: last))
                console.say(f"Following {self.job.folder}")
            while True:
                finished, steps, pulse, now = processes.on_leader(look)
                if pulse != last_pulse:
                    last_pulse, heard_at = pulse, now
                if last >= 0 and steps and steps[-1] < last:  # The trainer went back.
                    last = -1
                if fresh := [step for step in steps if step > last]:
                    yield fresh[0]
                    last = fresh[0]
                elif finished and steps:
                    return
                elif finished:
                    raise self.missing(steps)
                elif now - heard_at > runtime.follow_timeout_seconds:
                    raise RunError(
                        f"No sign of a trainer in {self.job.folder} for {runtime.follow_timeout_seconds:g} s "
                        "(--runtime.follow_timeout_seconds), and training has not finished."
                    )
                else:
                    time.sleep(runtime.poll_seconds)


def uses_pretrained(experiment: Experiment, launch: Launch, shelf: Shelf) -> bool:
    """An experiment with no training set takes its pretrained weights as step 0."""
    if launch.restore_checkpoint_dir or shelf.named_step or split_datasets(experiment)[0]:
        return False
    return not shelf.steps()


def open_session(
    experiment: Experiment, launch: Launch, shelf: Shelf, checkpoint: Checkpoint | None, *roles: str
) -> Session:
    if checkpoint:
        inherit(experiment, checkpoint, training=False)
    session = Session(experiment, launch.runtime, roles)
    if checkpoint is None and session.task.pretrained is None:
        raise shelf.missing([])
    return session


def open_weights(experiment: Experiment, launch: Launch) -> tuple[Session, Weights]:
    """The newest checkpoint, or the named one."""
    shelf = Shelf(launch)
    checkpoint = None if uses_pretrained(experiment, launch, shelf) else shelf.newest()
    session = open_session(experiment, launch, shelf, checkpoint)
    return session, session.weights(checkpoint)


def run_passes(
    experiment: Experiment,
    launch: Launch,
    role: str,
    make_passes: Callable[[Session, Job], list[Pass]],
    once: bool,
) -> dict[str, list[Record]]:
    """The loop of `eval`, `decode` and `decode_once`. Returns each dataset's rows of metrics."""
    shelf = Shelf(launch)
    rows: dict[str, dict[int, Record]] = {}
    damaged: list[int] = []
    passes: list[Pass] = []

    def checkpoints() -> Iterator[tuple[Checkpoint | None, bool]]:
        if uses_pretrained(experiment, launch, shelf):
            yield None, True
        elif once or shelf.named_step is not None:
            yield shelf.newest(), True
        else:
            for step in shelf.follow():
                with unless_damaged(step):
                    opened = shelf.open(step, verify=False)
                    yield opened, False

    @contextlib.contextmanager
    def unless_damaged(step: int) -> Iterator[None]:
        try:
            yield
        except format.Damaged as damage:
            if step in shelf.steps():  # Otherwise the trainer has just pruned it.
                console.say(f"{damage} Skipping it.")
                damaged.append(step)

    with contextlib.ExitStack() as stack:
        for checkpoint, verified in stack.enter_context(contextlib.closing(checkpoints())):  # type: ignore[type-var]
            if not passes:
                # The newest checkpoint has the user's latest overrides.
                latest = checkpoint if verified else shelf.newest()
                session = open_session(experiment, launch, shelf, latest, role)
                passes = make_passes(session, launch.job)
                for each in passes:
                    stack.callback(each.close)
                console.say(session.describe())
            step = checkpoint.step if checkpoint else 0
            source = checkpoint.manifest.id if checkpoint else session.task.pretrained.fingerprint()  # type: ignore[union-attr]
            weights = None
            with unless_damaged(step):
                for each in passes:
                    row = each.earlier_result(step, source)
                    if row:
                        each.show(row)
                    elif weights is None:
                        if checkpoint and not verified:
                            checkpoint.verify(processes.exchange)
                        weights = session.weights(checkpoint)
                        launch.job.create()
                    rows.setdefault(each.dataset, {})[step] = row or each.run(weights)  # type: ignore[arg-type]
    if damaged:
        raise RunError(f"Skipped the damaged steps {damaged}; the others are done.")
    results = {name: list(by_step.values()) for name, by_step in rows.items()}
    if refused := sum(found[-1].get("refused", 0) for found in results.values()):
        total = sum(found[-1]["rows"] for found in results.values())
        raise UserError(
            f"{refused} of {total} requests were refused; their rows have an 'error'. The others are done."
        )
    return results
