"""Where training starts: the job's own checkpoint, another's, pretrained weights or fresh ones."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoints import format
from ..checkpoints.manager import clear_unfinished, move_aside
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..config.knobs import Role
from ..core import console, files, trees
from ..core.errors import UserError
from ..kernels.quantized import is_quantized
from ..models import lora
from ..models.classifier import Classifier
from ..tasks.task import TrainState
from .finder import CheckpointFinder
from .folder import Launch
from .resolve import changed_knobs, resolve
from .session import REFERENCE, Session, require_same_weights, stored_name
from .summaries import forget_after


@dataclasses.dataclass
class Start:
    """The checkpoint that training starts from, if any, and what the search for it saw."""

    checkpoint: Checkpoint | None = None
    is_own: bool = False
    origin: format.Origin | None = None
    damaged: list[int] = dataclasses.field(default_factory=list)
    steps_seen: list[int] = dataclasses.field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(experiment: Experiment, launch: Launch) -> Start:
    """Only reads. `clear_the_way` acts on the result, once all else has been checked."""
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


def _is_same_run(experiment: Experiment, newest: Checkpoint) -> bool:
    """Whether this command would have led to that checkpoint, on any devices and at any length."""
    with console.muted():
        wanted = resolve(experiment, newest, training=True)
    knobs = wanted.knobs()
    return all(
        name in ("num_train_steps", "num_epochs", "microbatches") or Role.LOCAL in knobs[name].roles
        for name in changed_knobs(wanted, newest)
    )


def clear_the_way(launch: Launch, start: Start) -> None:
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
    """Those that a new run does not draw."""
    source = session.task.pretrained
    given = source.load(trees.flatten(session.float_layout), session.hold) if source else {}
    return given | (_warm_weights(session, warm_source) if warm_source else {})


def _begins_a_reference(session: Session, checkpoint: Checkpoint) -> bool:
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


def warm_start_source(experiment: Experiment, launch: Launch) -> Checkpoint | None:
    if not experiment.warm_start_dir:
        return None
    flags = {"restore_checkpoint_dir": experiment.warm_start_dir, "restore_checkpoint_step": None}
    return CheckpointFinder(dataclasses.replace(launch, **flags)).newest()  # type: ignore[arg-type]


def _warm_weights(session: Session, source: Checkpoint) -> dict[str, Any]:
    is_alike = source.manifest.knobs.get("frozen_dtype", "auto") == session.task.frozen_dtype
    layout = session.layout if is_alike else session.float_layout
    experiment, wanted = session.experiment, trees.flatten(layout)
    skipped = {
        n
        for skip in experiment.warm_start_skip
        for n in trees.matching("warm_start_skip", skip, wanted)
    }
    ours, theirs = experiment.assets.values.get("tokenizer"), source.assets().get("tokenizer")
    if ours != theirs and {"embedding", "embedding.values"} & (wanted.keys() - skipped):
        raise UserError(
            f"The tokenizer does not match that of {source.path}. Use the same one, or start the "
            "embedding afresh with --fdl.warm_start_skip=[embedding]."
        )
    renamed: dict[str, str] = {}
    for pattern, replacement in experiment.warm_start_rules.items():
        for name in trees.matching("warm_start_rules", pattern, wanted):
            try:
                renamed.setdefault(name, re.sub(pattern, replacement, name))
            except re.error as error:
                raise UserError(f"warm_start_rules: '{replacement}': {error}.") from None
    names = {
        n: stored_name(source, renamed.get(n, n), experiment.use_ema)
        for n in wanted
        if n not in skipped
    }
    _require_its_adapters(session, source, names.values())
    for name, stored in list(names.items()):
        is_new_head = name == "head" and _has_other_labels(session, source)
        if is_new_head or (lora.is_adapter(name) and stored not in source.manifest.arrays):
            del names[name]
        elif not source.holds(stored, wanted[name]):
            raise UserError(
                f"{name} needs {stored} of shape {list(wanted[name].shape)}, but {source.path} has "
                f"{source.manifest.arrays.get(stored, ['none'])[0]}. Rename it with "
                "warm_start_rules, or list it in warm_start_skip."
            )
    restored = source.restore({stored: wanted[name] for name, stored in names.items()})
    console.say(f"Warm start: {len(names)} of {len(wanted)} weights from {source.path}")
    # Two weights may come from one, and each needs a buffer of its own to be donated.
    found = trees.fill(layout, {name: restored[stored].copy() for name, stored in names.items()})
    weights = trees.flatten(found, is_quantized)
    return {name: x for name, x in weights.items() if name in names or f"{name}.values" in names}


def _has_other_labels(session: Session, source: Checkpoint) -> bool:
    if not isinstance(session.task.model, Classifier):
        return False
    ours, theirs = session.experiment.assets.values.get("labels"), source.assets().get("labels")
    return ours != theirs or "params.head" not in source.manifest.arrays


def _require_its_adapters(session: Session, source: Checkpoint, taken: Iterable[str]) -> None:
    """Without them, or at another scale, a warm start would lose all that the source learned."""
    experiment, knobs = session.experiment, source.manifest.knobs
    adapters = {
        name.removeprefix("params.")
        for name in source.manifest.arrays
        if name.startswith("params.") and lora.is_adapter(name)
    }
    for skip in experiment.warm_start_skip:
        adapters -= {name for name in adapters if re.search(skip, name)}
    lost = adapters - {name.partition(".")[2] for name in taken}

    def scale(of: Mapping[str, Any]) -> float:
        return (of.get("lora_alpha") or 0) / (of.get("lora_rank") or 1) or 1

    if lost or (adapters and scale(knobs) != scale(experiment.knob_values())):
        names = ("lora_rank", "lora_alpha", "lora_targets", "prefix_length")
        own = " ".join(f"{name}={knobs[name]}" for name in names if knobs.get(name))
        raise UserError(
            f"{source.path} has adapters, and this model would lose or rescale them. Give it "
            f"{own}, or merge them first with --mode=export."
        )


def _fresh_state(session: Session, layout: TrainState, given: dict[str, Any]) -> TrainState:
    """The weights come first, so that the optimizer takes the room that drawing them needed."""
    backend, seed = session.backend, session.experiment.seed
    params = session.complete(given)
    return backend.create(session.init_state, layout, params, seed)
