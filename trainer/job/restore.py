"""Where training starts: the job's own checkpoint, another's, pretrained weights or fresh ones."""

import dataclasses
from typing import Any

from ..checkpoints import format
from ..checkpoints.manager import clear_unfinished, move_aside
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..config.knobs import Role
from ..core import console, files, trees
from ..core.errors import UserError
from ..kernels.quantized import is_quantized
from ..tasks.task import TrainState
from .finder import CheckpointFinder
from .folder import Launch
from .resolve import changed_knobs, resolve
from .session import REFERENCE, Session, require_same_weights
from .summaries import forget_after
from .warm_start import warm_weights


@dataclasses.dataclass
class Start:
    """The checkpoint that training starts from, if any, and the steps found in the job folder."""

    checkpoint: Checkpoint | None = None
    is_own: bool = False
    origin: format.Origin | None = None
    damaged: list[int] = dataclasses.field(default_factory=list)
    steps_seen: list[int] = dataclasses.field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(experiment: Experiment, launch: Launch) -> Start:
    """It changes no file. `prepare_folder` does that later, once all else has been checked."""
    finder = CheckpointFinder(launch)
    own = CheckpointFinder(
        dataclasses.replace(launch, restore_checkpoint_dir=None, restore_checkpoint_step=None)
    )
    is_elsewhere, step = finder.root != own.root, None if finder.asked == "latest" else finder.asked
    origin = None
    if is_elsewhere or step is not None:
        origin = format.Origin(str(finder.root) if is_elsewhere else None, step)
    start = Start(origin=origin, steps_seen=own.steps())
    if start.steps_seen:
        newest = own.newest(start.damaged.append)
        is_relaunch = origin == newest.manifest.origin and _is_same_run(experiment, newest)
        if origin is None or is_elsewhere or is_relaunch:
            if origin and is_elsewhere and not is_relaunch:
                console.say(
                    f"This job has checkpoints of its own, so {finder.root} is not used. "
                    "To start from there, choose another --job_log_dir."
                )
            return dataclasses.replace(
                start, checkpoint=newest, is_own=True, origin=newest.manifest.origin
            )
    if origin:
        checkpoint = finder.choose(prefer_best=False)[0]
        return dataclasses.replace(start, checkpoint=checkpoint, is_own=not is_elsewhere)
    return start


def checkpoint_for_report(launch: Launch) -> Checkpoint | None:
    """The named or the newest one, unverified, for modes that read only its knobs and assets."""
    finder = CheckpointFinder(launch)
    is_named = launch.restore_checkpoint_dir or finder.asked is not None
    return finder.choose(False, verify=False)[0] if is_named or finder.steps() else None


def _is_same_run(experiment: Experiment, newest: Checkpoint) -> bool:
    """Whether this command would have led to that checkpoint, on any devices and at any length."""
    with console.muted():
        wanted = resolve(experiment, newest, training=True)
    knobs = wanted.knobs()
    return all(
        name in ("num_train_steps", "num_epochs", "microbatches") or Role.LOCAL in knobs[name].roles
        for name in changed_knobs(wanted, newest)
    )


def prepare_folder(launch: Launch, start: Start) -> None:
    """Moves aside, and never deletes, the checkpoints that lie ahead of the start."""
    job = launch.job
    job.mark_training(finished=False)
    files.make_folder(job.checkpoints)
    clear_unfinished(job.checkpoints)
    for step in format.list_steps(job.checkpoints):
        if step > start.step:
            into = job.checkpoints / ("damaged" if step in start.damaged else "superseded")
            moved = move_aside(format.step_folder(job.checkpoints, step), into)
            console.say(f"Moved step {step} to {moved}")
    forget_after(job.summaries, start.step)


def initial_state(
    session: Session, checkpoint: Checkpoint | None, warm_source: Checkpoint | None
) -> TrainState:
    layout = session.state_layout
    session.backend.require_room(layout)
    if checkpoint is None:
        state = _fresh_state(session, layout, first_weights(session, warm_source))
        kept = trees.flatten({"model_state": layout.model_state})
        if warm_source and (kept := {n: x for n, x in kept.items() if warm_source.holds(n, x)}):
            state = trees.fill(state, warm_source.restore(kept))
        return state

    wanted = trees.flatten(layout)
    require_same_weights(checkpoint, trees.flatten(layout.params))
    afresh = [
        part
        for part in ("opt_state", "ema")
        if not all(checkpoint.holds(name, x) for name, x in wanted.items() if name.startswith(part))
    ]
    if checkpoint.manifest.knobs.get("seed") != session.experiment.seed:
        afresh.append("rng")
    afresh += ["reference"] * _begins_a_reference(session, checkpoint)
    restored = checkpoint.restore(
        {n: x for n, x in wanted.items() if n.split(".")[0] not in afresh}
    )
    state = trees.fill(layout, restored)
    if not afresh:
        return state
    console.say(f"Starting afresh, since the config has changed: {', '.join(afresh)}.")
    weights = trees.flatten(state.params, is_quantized)
    kept = {name: array for name, array in restored.items() if not name.startswith("params.")}
    return trees.fill(_fresh_state(session, layout, weights), kept)


def first_weights(session: Session, warm_source: Checkpoint | None) -> dict[str, Any]:
    """The weights that a new run takes from `pretrained` or from a warm start."""
    source = session.task.pretrained
    given = source.load(trees.flatten(session.float_layout), session.hold) if source else {}
    return given | (warm_weights(session, warm_source) if warm_source else {})


def _begins_a_reference(session: Session, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's weights become the reference, since another objective trained it."""
    wanted = trees.flatten({"reference": session.state_layout.reference}).keys()
    stored = {name for name in checkpoint.manifest.arrays if name.startswith("reference.")}
    begun = checkpoint.assets().get(REFERENCE, {}).get("objective")
    if not wanted or begun != type(session.task.objective).__name__:
        return bool(wanted)
    if wanted != stored:
        raise UserError(
            f"{checkpoint.path} has no reference for the weights that would now be trained, as "
            "after a change of kl_weight from 0, or of freeze. Start a new job from it with "
            "warm_start_dir."
        )
    return False


def _fresh_state(session: Session, layout: TrainState, given: dict[str, Any]) -> TrainState:
    """The weights come first, so that the optimizer reuses the memory of initializing them."""
    backend, seed = session.backend, session.experiment.seed
    params = session.complete(given)
    return backend.create(session.init_state, layout, params, seed)
