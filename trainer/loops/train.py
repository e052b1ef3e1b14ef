"""The training loop."""

import contextlib
import functools
import time
import uuid

from ..backends import processes
from ..checkpoints.format import Damaged, Manifest, list_steps, step_folder
from ..checkpoints.manager import Checkpointer
from ..checkpoints.reader import Checkpoint
from ..checkpoints.retention import Retention, parse_duration
from ..core import console, files, trees
from ..core.contracts import Record
from ..core.errors import Preempted, RunError, UserError
from ..core.knobs import Role
from ..data.sources import PYDOC
from ..tasks.steps import train_step
from . import inherit, start
from .best import Best
from .decode import decodings
from .evaluate import evaluations
from .experiment import Experiment
from .job import Launch
from .meter import Meter
from .passes import Pass
from .preemption import Stopped, StopRequests
from .profile import Profile
from .session import Session, Weights, first_row, split_datasets
from .summaries import Summaries
from .watchdog import watched


def train_and_evaluate(experiment: Experiment, launch: Launch) -> Record:
    """Returns the last step's row of training metrics, with each dataset's under its name."""
    count = len(split_datasets(experiment)[0])
    if count != 1:
        raise UserError(
            f"Training needs exactly one training set; {experiment.qualified_name()} has {count}."
        )
    job = launch.job
    with contextlib.ExitStack() as stack:
        # A new folder is claimed only after the checks, so that a mistake leaves nothing behind.
        is_used = processes.on_leader(job.status.exists)
        if is_used:
            processes.on_leader(lambda: stack.enter_context(job.claimed()))
        trainer = Trainer(experiment, launch, stack)
        if not is_used:
            processes.on_leader(lambda: stack.enter_context(job.claimed()))
            if processes.on_leader(lambda: list_steps(job.checkpoints)) != trainer.start.steps_seen:
                raise UserError(
                    f"Another trainer has just saved in {job.folder}. Launch again to resume."
                )
        return trainer.run()


class Trainer:
    def __init__(self, experiment: Experiment, launch: Launch, stack: contextlib.ExitStack) -> None:
        """Checks and builds everything, and writes nothing in the job folder."""
        self.experiment, self.launch, self._stack = experiment, launch, stack
        self.start = start.find_start(experiment, launch)
        checkpoint = self.start.checkpoint
        self._overridden = experiment.overridden()
        if checkpoint:
            self._overridden = inherit.inherit(experiment, checkpoint, training=True)
            fixed = (Role.WEIGHTS, Role.RUN) if self.start.is_own else (Role.WEIGHTS,)
            if not launch.allow_config_change:
                inherit.refuse_changes(checkpoint, inherit.changes(experiment, checkpoint, *fixed))
        inherit.settle_dtype(experiment)
        warm_source = None if checkpoint else start.warm_start_source(experiment, launch)

        self._best = Best(experiment)
        roles = ["train", "eval", *["decode"] * launch.decode_during_train]
        self.session = session = Session(experiment, launch.runtime, roles)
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
        (self._data,) = session.datasets["train"]
        self._fingerprint = self._data.prepare(launch.runtime)
        self.step, self._position = self.start.step, 0
        self._lost_its_text = False
        if checkpoint:
            self._continue_from(checkpoint.manifest)

        self._evaluations = (
            evaluations(session, launch) if launch.eval_on_test or self._best.is_wanted else []
        )
        self._decodings = decodings(session, launch) if launch.decode_during_train else []
        self._decode_interval = experiment.decode_interval_steps or experiment.eval_interval_steps
        self.state = start.initial_state(session, checkpoint, warm_source)
        self._saved_step = self.step if self.start.is_own else None
        self._launch_id = processes.on_leader(lambda: uuid.uuid4().hex)
        self._results: Record = {}
        self._config_text = ""

    def run(self) -> Record:
        experiment, job, stack = self.experiment, self.launch.job, self._stack
        console.say(f"{self.session.describe()}\nJob folder: {job.folder}")
        stack.enter_context(watched(self.launch.runtime, lambda: f"Step {self.step + 1}"))
        processes.on_leader(self._prepare_folder)
        self._checkpointer = Checkpointer(
            job.checkpoints, self._retention, processes.exchange, job.is_awaited
        )
        stack.callback(self._checkpointer.close)
        if self._best.is_wanted and not self._lost_its_text:
            self._best.measure_with(self._evaluations[0].provenance, self._score_again)
        if self.start.checkpoint:
            finished = "Training has already finished" if self._is_finished() else "Resuming"
            console.say(f"{finished} at step {self.step}, from {self.start.checkpoint.path}")
            if self._is_finished() and inherit.changes(experiment, self.start.checkpoint):
                console.say("To train on, raise num_train_steps; to start over, use a new folder.")
        # A crash may have come between this step's save and its evaluation.
        if self.start.checkpoint and self._is_of_this_model(self.start.checkpoint):
            self._run_passes(self._evaluations, experiment.eval_interval_steps)
            self._run_passes(self._decodings, self._decode_interval)
        was_stopped = not self._is_finished() and self._train()
        if was_stopped:
            console.say(f"Asked to stop: saving step {self.step}.")
        self._save()
        self._checkpointer.wait()
        if was_stopped:
            raise Preempted(f"Stopped, with step {self.step} saved. Run the same command to go on.")
        processes.on_leader(lambda: job.mark_training(finished=True))
        self._best.show()
        console.say(f"Done: step {self.step} is in {job.checkpoints}")
        best = self._best.record if experiment.save_best else None
        return {"step": self.step, **self._results} | ({"best_step": best["step"]} if best else {})

    def _train(self) -> bool:
        """Returns whether a signal stopped it."""
        experiment, session, stack = self.experiment, self.session, self._stack
        batches, microbatches = session.feed(self._data, self._position)
        stack.enter_context(contextlib.closing(batches))
        step = functools.partial(train_step, session.task, session.backend, microbatches)
        update = session.backend.compile_update(step, self.state)
        count_flops = getattr(session.task.model, "training_flops", None)
        flops = count_flops and count_flops(first_row(self._data)) * self._data.batch_size
        self._meter = Meter(self.launch.started_at, flops)
        self._summaries = Summaries(self.launch.job.summaries / "train", self.step + 1)
        profile = Profile(self.launch.runtime.profile_steps, self.launch.job.summaries / "train")
        stack.callback(profile.close)
        stop = stack.enter_context(StopRequests())
        if not self._best.is_wanted:  # Otherwise the checkpoint has to record the score.
            session.check_stop = stop.check

        with console.Progress("train", experiment.num_train_steps, "step", self.step) as progress:
            for batch, _ in batches:
                profile.before(self.step + 1, self.state)
                self.state, results = update(self.state, batch)
                self.step += 1
                self._position += self._data.batch_size
                self._meter.add(self.step, results)
                progress.advance()
                progress.show(_status(self._check_finite(self._meter.latest)))
                stopping = stop.is_due()
                try:
                    self._after_step(stopping)
                except Stopped:
                    return True
                if stopping or self._is_finished():
                    console.say(f"train, step {self.step}:  {_status(self._results)}")
                    return not self._is_finished()
        self._save()
        raise UserError(
            f"The training set ended after step {self.step}. It must repeat without end."
        )

    def _after_step(self, stopping: bool) -> None:
        experiment = self.experiment
        evaluates = bool(self._evaluations) and self._is_due(experiment.eval_interval_steps)
        decodes = bool(self._decodings) and self._is_due(self._decode_interval)
        saves = stopping or self._is_due(experiment.save_interval_steps)
        self._checkpointer.check()
        if not (evaluates or decodes or saves or self._is_due(experiment.summary_interval_steps)):
            return
        row = self._check_finite(self._meter.drain())
        self._results |= row
        summarizes = self._is_due(experiment.summary_interval_steps)
        if summarizes:
            self._summarize(row)
        # The step is saved before it is evaluated, unless the checkpoint has to record the score.
        try:
            if evaluates and self._best.is_wanted:
                saves |= self._best.update(self._run_passes(self._evaluations, 1)[0])
        finally:
            if saves or self._is_finished():
                if not summarizes and self._is_finished():
                    self._summarize(row)
                self._save()
        if not stopping or self._is_finished():
            if not self._best.is_wanted:
                self._run_passes(self._evaluations, experiment.eval_interval_steps)
            self._run_passes(self._decodings, self._decode_interval)
        self._meter.restart()

    def _is_finished(self) -> bool:
        return self.step >= self.experiment.num_train_steps or self._best.is_out_of_patience

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self._is_finished()

    def _check_finite(self, row: Record) -> Record:
        skipped = row["skipped_in_a_row"]
        if skipped >= min(self.experiment.max_skipped_steps, self.experiment.num_train_steps):
            raise RunError(
                f"The loss or its gradient was not finite in {skipped} steps in a row, up to step "
                f"{row['step']}. Those updates were skipped. "
                "Try a lower learning_rate, or dtype=float32."
            )
        return row

    def _summarize(self, row: Record) -> None:
        self._summaries.append(
            {name: value for name, value in row.items() if name != "skipped_in_a_row"}
        )
        if self._config_text:
            self._summaries.text("config", self._config_text, self.step)
            self._config_text = ""

    def _run_passes(self, passes: list[Pass], interval: int) -> list[Record]:
        if not (passes and self._is_due(interval)):
            return []
        rows = [each.run(self._weights()) for each in passes]
        self._results |= {
            f"{each.kind}_{each.dataset}": row for each, row in zip(passes, rows, strict=True)
        }
        if passes is self._evaluations and not self._is_finished():
            self.launch.after_evaluation(rows[0])
        return rows

    def _weights(self) -> Weights:
        averages = self.state.ema if self.experiment.use_ema else {}
        params = trees.fill(self.state.params, averages)
        return Weights(self.step, self._weights_id(), params, self.state.rng)

    def _is_of_this_model(self, checkpoint: Checkpoint) -> bool:
        return not inherit.changed_knobs(self.experiment, checkpoint, Role.WEIGHTS)

    def _score_again(self, step: int) -> Record | None:
        """None if that step is no longer there, or is not of this model."""
        try:
            kept = Checkpoint(step_folder(self.launch.job.checkpoints, step))
            if not self._is_of_this_model(kept):
                return None
            kept.verify(processes.exchange)
            weights = self._weights() if step == self.step else self.session.weights(kept)
        except Damaged, UserError:
            return None
        return self._evaluations[0].run(weights)

    def _save(self) -> None:
        if self._saved_step == self.step:
            return
        manifest = Manifest(
            step=self.step,
            id=self._weights_id(),
            saved_at=time.time(),
            experiment=self.experiment.qualified_name(),
            knobs=inherit.as_stored(self.experiment.knob_values()),
            overridden=sorted(self._overridden),
            data_position=self._position,
            data_fingerprint=self._fingerprint,
            origin=self.start.origin,
            best=self._best.record,
        )
        self._checkpointer.save(trees.flatten(self.state), manifest, self.experiment.assets.values)
        self._saved_step = self.step

    def _weights_id(self) -> str:
        checkpoint = self.start.checkpoint
        is_unchanged = checkpoint and checkpoint.step == self.step
        return (
            checkpoint.manifest.id
            if checkpoint and is_unchanged
            else f"{self._launch_id}-{self.step}"
        )

    def _continue_from(self, manifest: Manifest) -> None:
        experiment, checkpoint = self.experiment, self.start.checkpoint
        assert checkpoint
        if self.start.is_own:
            self._best.resume(manifest)
        if manifest.data_fingerprint == self._fingerprint:
            self._position = manifest.data_position
        else:
            self._take_new_data(checkpoint)
        for change in inherit.changes(experiment, checkpoint):
            console.say(f"Changed: {change}.")

    def _take_new_data(self, checkpoint: Checkpoint) -> None:
        experiment = self.experiment
        knobs = [name for name, knob in experiment.knobs().items() if Role.DATA in knob.roles]
        found = inherit.changes(experiment, checkpoint, Role.DATA)
        reads_pydoc = any(PYDOC[0] in str(getattr(experiment, name)) for name in knobs)
        if not found and reads_pydoc and "pydoc" not in checkpoint.assets():
            self._lost_its_text = self.start.is_own and self._is_finished()
            if self._lost_its_text:
                return
            found = [
                f"{PYDOC[0]} is Python's own documentation, and the job began on another version "
                "of Python, before checkpoints held that text"
            ]
        found = found or [f"the content of {(knobs or ['the training set'])[-1]} has changed"]
        if self.start.is_own and not self.launch.allow_config_change:
            inherit.refuse_changes(checkpoint, found)
        console.say("The training data is new, so it is read from its start.")

    def _prepare_folder(self) -> None:
        start.clear_the_way(self.launch, self.start)
        self._config_text = self.session.config_text()
        files.write_text(self.launch.job.folder / "model_params.txt", self._config_text)


def _status(row: Record) -> str:
    parts = [f"loss {row['loss']:.4f}", f"{row['tokens_per_second']:,.0f} tokens/s"]
    parts += [f"MFU {row['mfu']:.1%}"] if "mfu" in row else []
    parts += [f"{row['skipped_steps']} non-finite steps skipped"] if row["skipped_steps"] else []
    return "  ".join(parts)
