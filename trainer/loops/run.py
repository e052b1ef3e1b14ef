"""A training run: what it starts from, its state, and how it saves and evaluates that."""

import contextlib
import copy
import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from ..checkpoints.format import Damaged, Manifest, step_folder
from ..checkpoints.manager import Checkpointer
from ..checkpoints.reader import Checkpoint
from ..checkpoints.retention import Retention, parse_duration
from ..config.experiment import Experiment
from ..config.knobs import Role
from ..core import console, files, trees
from ..core.errors import UserError, unknown
from ..core.hook import Hook
from ..core.protocols import CountsFlops, Record
from ..data.io.sources import PYDOC
from ..data.text.rollout_prompts import RolloutPrompts
from ..distributed import processes
from ..job import length, reference, resolve, restore
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights, first_row
from ..job.warm_start import warm_start_source
from .best import Best
from .decode import decodings
from .evaluate import evaluations
from .meter import Meter
from .rollouts import Rollouts
from .trackers import tracker_hooks


class Run:
    """What the loop and its hooks share."""

    def __init__(self, experiment: Experiment, launch: Launch) -> None:
        """Checks and builds everything, and writes nothing in the job folder."""
        self.launch, self.job = launch, launch.job
        self.start = restore.find_start(experiment, launch)
        checkpoint = self.start.checkpoint
        warm_source = None if checkpoint else warm_start_source(experiment, launch)
        self.experiment = experiment = resolve.resolve(
            experiment, checkpoint, training=True, warm_source=warm_source
        )
        self._overridden, epochs = experiment.overridden(), length.epochs_of(experiment)
        if checkpoint:
            self._check_knobs(checkpoint)
        self.best = Best(experiment)
        self.session = session = self._new_session()
        self._retention = Retention(
            experiment.save_max_to_keep,
            parse_duration("save_keep_interval_duration", experiment.save_keep_interval_duration),
            experiment.save_best,
            launch.checkpoint_todelete_subdir,
        )
        if session.task.learner is None:
            raise UserError(f"The task of {experiment.qualified_name()} has no learner.")
        for dataset in session.datasets["eval"]:
            dataset.check()
        (self.data,) = session.datasets["train"]
        self._fingerprint = self.data.prepare(launch.runtime)
        self.step, self.position = self.start.step, 0
        self.is_stopping = self.must_save = self._was_told_to_finish = False
        self._lost_its_text = False
        """Whether the job has finished on the `pydoc:` text of another version of Python."""
        self.check_stop: Callable[[], None] = lambda: None
        if checkpoint:
            self._continue_from(checkpoint)
        self.stop = length.rows_in(epochs, self.data) if epochs else None
        """The position in the data at which the last epoch ends."""
        if self.stop or experiment.num_epochs:
            self._set_length(epochs)
            session = self.session
        for change in resolve.changes(self.experiment, checkpoint) if checkpoint else ():
            console.say(f"Changed: {change}.")
        self._prepare_reference(warm_source)
        is_generated = isinstance(self.data, RolloutPrompts)
        self.rollouts = Rollouts(session, self.data) if is_generated else None

        is_held_out = getattr(experiment, "eval_fraction", None)
        evaluates = launch.eval_on_test or self.best.is_wanted or is_held_out
        self.evaluations = evaluations(session, launch) if evaluates else []
        self.decodings = decodings(session, launch) if launch.decode_during_train else []
        self.decode_interval = experiment.decode_interval_steps or experiment.eval_interval_steps
        self.hooks = [*map(_checked, self.experiment.hooks()), *launch.hooks]
        self.trackers = tracker_hooks(self.experiment.trackers)
        named = trees.flatten(session.layout)
        assert session.task.learner
        session.task.learner.check({name: named[name] for name in session.task.trainable(named)})
        self.state = restore.initial_state(session, checkpoint, warm_source)
        self.state = self.state.replace(companions=session.companions.weights_in_step())
        self._saved_step = self.step if self.start.is_own else None
        self._launch_id = processes.on_leader(lambda: uuid.uuid4().hex)
        self._results: Record = {}

    @property
    def is_finished(self) -> bool:
        is_at_the_end = self.step >= self.experiment.num_train_steps
        return is_at_the_end or self._was_told_to_finish or self.best.is_out_of_patience

    def is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.is_finished

    def finish(self) -> None:
        """Ends training after this step, as if it were the last. Every process must call it."""
        self._was_told_to_finish = True

    @functools.cached_property
    def meter(self) -> Meter:
        model, flops = self.session.task.model, None
        if isinstance(model, CountsFlops) and not self.session.task.objective:
            flops = model.training_flops(first_row(self.data)) * self.data.batch_size
        max_skipped = min(self.experiment.max_skipped_steps, self.experiment.num_train_steps or 1)
        checkpoint = self.start.checkpoint
        seen = checkpoint.manifest.tokens_seen if checkpoint and checkpoint.step else 0
        return Meter(self.launch.started_at, flops, max_skipped, seen)

    @property
    def host_metrics(self) -> Record:
        rows = self.data.rows_per_epoch()
        epoch = {"epoch": self.position / rows} if rows else {}
        return {"step": self.step} | epoch | (self.rollouts.metrics if self.rollouts else {})

    @functools.cached_property
    def config_text(self) -> str:
        return self.session.config_text()

    def open_folder(self, stack: contextlib.ExitStack) -> None:
        """Readies the job folder for this run's checkpoints."""

        def prepare() -> None:
            restore.prepare_folder(self.launch, self.start)
            files.write_text(self.job.folder / "model_params.txt", self.config_text)

        console.say(f"{self.session.describe()}\nJob folder: {self.job.folder}")
        processes.on_leader(prepare)
        self.checkpointer = Checkpointer(
            self.job.checkpoints, self._retention, processes.exchange, self.job.is_awaited
        )
        stack.callback(self.checkpointer.close)

    def catch_up(self) -> None:
        """Brings the results of the step that it resumes up to date."""
        checkpoint = self.start.checkpoint
        if self.best.is_wanted and not self._lost_its_text:
            self.best.measure_with(self.evaluations[0].provenance, self._score_again)
        if not checkpoint:
            return
        doing = "Training has already finished" if self.is_finished else "Resuming"
        console.say(f"{doing} at step {self.step}, from {checkpoint.path}")
        if self.is_finished and resolve.changes(self.experiment, checkpoint):
            console.say(
                "To train on, raise num_train_steps or num_epochs; to start over, use a new folder."
            )
        # A crash may have come between this step's save and its evaluation.
        if self._is_of_this_model(checkpoint):
            self.run_passes(self.evaluations * self.is_due(self.experiment.eval_interval_steps))
            self.run_passes(self.decodings * self.is_due(self.decode_interval))

    def run_passes(self, passes: list[Pass]) -> list[Record]:
        rows = [each.run(self._weights(), self.check_stop) for each in passes]
        for each, row in zip(passes, rows, strict=True):
            self._results[f"{each.kind}_{each.dataset}"] = row
            for hook in self.hooks if each in self.evaluations else ():
                hook.after_evaluation(self.step, each.dataset, row)
        return rows

    def outcome(self) -> Record:
        best = self.best.record if self.experiment.save_best else None
        last = self.meter.latest if self.step > self.start.step else {}
        return {"step": self.step, **last, **self._results} | (
            {"best_step": best["step"]} if best else {}
        )

    def _new_session(self) -> Session:
        roles = ["train", "eval", *["decode"] * self.launch.decode_during_train]
        return Session(self.experiment, self.launch.runtime, roles)

    def _check_knobs(self, checkpoint: Checkpoint) -> None:
        """Takes over the checkpoint's overrides, and refuses changes that make another run."""
        experiment, is_own = self.experiment, self.start.is_own
        if not is_own and "trackers" not in self._overridden:
            # Another job's checkpoint must not make this one send anything.
            self._resolve(trackers=type(experiment).trackers)
        self._overridden |= experiment.knobs().keys() & checkpoint.manifest.overridden
        fixed = (Role.WEIGHTS, Role.RUN) if is_own else (Role.WEIGHTS,)
        if not self.launch.allow_config_change:
            resolve.refuse_changes(checkpoint, resolve.changes(experiment, checkpoint, *fixed))

    def _set_length(self, epochs: float | None) -> None:
        """Turns epochs into steps. The schedule depends on those, so the task is built again."""
        steps = self.experiment.num_train_steps
        if self.stop:
            steps = length.steps_until(self.stop, self.data, self.step, self.position)
        if not epochs:
            self._overridden.add("num_epochs")  # So that it stays unset after a resume.
        self._resolve(num_epochs=epochs, num_train_steps=steps)
        self.session, self.best.experiment = self._new_session(), self.experiment

    def _prepare_reference(self, warm_source: Checkpoint | None) -> None:
        reference.record_source(self.session, self.start.checkpoint, warm_source)
        steps_left = max(self.experiment.num_train_steps - self.step, 0)
        end = self.stop or self.position + steps_left * self.data.batch_size
        reference.store_scores(self.session, [self.data], self.position, end)

    def _weights(self) -> Weights:
        averages = self.state.ema if self.experiment.use_ema else {}
        state, params = self.state, trees.fill(self.state.params, averages)
        rest = state.rng, state.model_state, state.reference, state.companions
        return Weights(self.step, self._weights_id(), params, *rest)

    def _is_of_this_model(self, checkpoint: Checkpoint) -> bool:
        return not resolve.changed_knobs(self.experiment, checkpoint, Role.WEIGHTS)

    def _score_again(self, step: int) -> Record | None:
        """Evaluates a saved step. None if it is gone, damaged, or has another architecture."""
        try:
            kept = Checkpoint(step_folder(self.job.checkpoints, step))
            if not self._is_of_this_model(kept):
                return None
            kept.verify(processes.exchange)
            weights = self._weights() if step == self.step else self.session.weights(kept)
        except Damaged, UserError:
            return None
        return self.evaluations[0].run(weights)

    def save(self) -> None:
        """Starts to save this step, unless it is saved. Every process must call it."""
        self.must_save = False
        if self._saved_step == self.step:
            return
        self.meter.drain()
        manifest = Manifest(
            step=self.step,
            id=self._weights_id(),
            saved_at=time.time(),
            experiment=self.experiment.qualified_name(),
            knobs=resolve.as_stored(self.experiment.knob_values()),
            overridden=sorted(self._overridden),
            data_position=self.position,
            data_fingerprint=self._fingerprint,
            origin=self.start.origin,
            best=self.best.record,
            tokens_seen=self.meter.tokens_seen,
        )
        arrays = trees.flatten(self.state.replace(companions={}))
        self.checkpointer.save(arrays, manifest, self.experiment.assets.values)
        self._saved_step = self.step

    def _weights_id(self) -> str:
        checkpoint = self.start.checkpoint
        if checkpoint and checkpoint.step == self.step:
            return checkpoint.manifest.id
        return f"{self._launch_id}-{self.step}"

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.manifest
        if self.start.is_own:
            self.best.resume(manifest)
        if manifest.data_fingerprint != self._fingerprint:
            self._take_new_data(checkpoint)
            return
        self.position = manifest.data_position
        is_rewritten = length.rewrites_the_mixture(self.experiment, manifest)
        if is_rewritten and not self.launch.allow_config_change:
            change = "mixture_schedule or batch_size has changed for steps that are done"
            resolve.refuse_changes(checkpoint, [change])

    def _resolve(self, **knobs: Any) -> None:
        """Sets knobs that depend on the checkpoint or the data. They are not user overrides."""
        changed = copy.copy(self.experiment)
        vars(changed).update(knobs)
        self.experiment = changed

    def _take_new_data(self, checkpoint: Checkpoint) -> None:
        experiment = self.experiment
        knobs = [name for name, knob in experiment.knobs().items() if Role.DATA in knob.roles]
        found = resolve.changes(experiment, checkpoint, Role.DATA)
        reads_pydoc = any(PYDOC[0] in str(getattr(experiment, name)) for name in knobs)
        if not found and reads_pydoc and "pydoc" not in checkpoint.assets():
            self._lost_its_text = self.start.is_own and self.is_finished
            if self._lost_its_text:
                return
            found = [
                f"{PYDOC[0]} is Python's own documentation, and the job began on another version "
                "of Python, before checkpoints held that text"
            ]
        found = found or [f"the content of {(knobs or ['the training set'])[-1]} has changed"]
        if self.start.is_own and not self.launch.allow_config_change:
            resolve.refuse_changes(checkpoint, found)
        console.say("The training data is new, so it is read from its start.")


def _checked(hook: Hook) -> Hook:
    if not isinstance(hook, Hook):
        raise UserError(f"hooks() must return instances of meshloop.Hook, not {hook!r:.60}.")
    methods = [name for name, item in vars(Hook).items() if callable(item) and name[0] != "_"]
    for name in (name for name in vars(type(hook)) if name not in methods):
        if name.startswith(("before_", "after_", "on_")):
            raise unknown(f"{type(hook).__name__} method", name, methods, "Nothing would call it.")
    return hook
