"""The training loop."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from ..checkpoints.format import list_steps
from ..config.experiment import Experiment
from ..core import console
from ..core.errors import Preempted, UserError
from ..core.hook import Hook
from ..core.protocols import Record
from ..distributed import processes
from ..distributed.preemption import Stopped, StopRequests
from ..distributed.watchdog import watched
from ..job.folder import Launch
from ..job.session import split_datasets
from ..tasks.steps import train_step
from ..tasks.task import TrainState
from . import hooks
from .meter import StepMetrics
from .profiler import Profiler
from .rewards import RolloutFailed
from .run import Run


def train_and_evaluate(experiment: Experiment, launch: Launch) -> Record:
    """Returns the last step's row of training metrics, with each dataset's under its name."""
    count = len(split_datasets(experiment)[0])
    if count != 1:
        hint = " Is train_files set?" * (not count and not getattr(experiment, "train_files", True))
        name = experiment.qualified_name()
        raise UserError(f"Training needs exactly one training set; {name} has {count}.{hint}")
    job = launch.job
    with contextlib.ExitStack() as stack:
        # A new folder is claimed only after the checks, so that a mistake leaves nothing behind.
        is_used = processes.on_leader(job.status.exists)
        if is_used:
            processes.on_leader(lambda: stack.enter_context(job.claimed()))
        trainer = Trainer(experiment, launch)
        if not is_used:
            processes.on_leader(lambda: stack.enter_context(job.claimed()))
            if processes.on_leader(lambda: list_steps(job.checkpoints)) != trainer.start.steps_seen:
                raise UserError(
                    f"Another trainer has just saved in {job.folder}. Launch again to resume."
                )
        return trainer.train(stack)


class Trainer(Run):
    """Takes steps, and calls the hooks around them.

    A hook may read `experiment`, `job.folder`, `step` and `state`, and may call `save()` and
    `finish()`.
    """

    def train(self, stack: contextlib.ExitStack) -> Record:
        stack.enter_context(watched(self.launch.runtime, lambda: f"Step {self.step + 1}"))
        self.open_folder(stack)
        stack.enter_context(
            self.job.recording_failures() if processes.is_leader() else contextlib.nullcontext()
        )
        self.hooks += self._built_in_hooks()
        for hook in self.hooks:
            hook.before_training(self)
            stack.callback(hook.close)
        self.catch_up()

        try:
            for metrics in self._steps(stack):
                self._after_step(metrics)
        except Stopped:
            self.is_stopping = True
            return self._stop()
        except RolloutFailed as failure:
            self.save()
            self.checkpointer.wait()
            raise RolloutFailed(f"{failure}\nStep {self.step} is saved.") from failure
        if not self.is_finished:
            return self._stop()

        self.save()
        self.checkpointer.wait()
        processes.on_leader(lambda: self.job.mark_training(finished=True))
        for hook in self.hooks:
            hook.after_training(self.step, self.state)
        self.best.show()
        console.say(f"Done: step {self.step} is in {self.job.checkpoints}")
        return self.outcome()

    def _steps(self, stack: contextlib.ExitStack) -> Iterator[StepMetrics]:
        """Yields after each step, until training has finished or a signal has come."""
        if self.is_finished:
            return
        session = self.session
        if self.rollouts:
            batches, microbatches = self.rollouts.feed(
                lambda: self.state.params, self.step, self.position, self.stop
            )
        else:
            batches, microbatches = session.feed(self.data, self.position, self.stop)
        stack.enter_context(contextlib.closing(batches))
        step = functools.partial(train_step, session.task, session.backend, microbatches)
        update = session.backend.compile_update(step, self.state)
        stop = stack.enter_context(StopRequests())
        if not self.best.is_wanted:  # Otherwise the checkpoint has to record the score.
            self.check_stop = stop.check
        if session.task.objective:  # Its first step may be done before the meter is first used.
            self.meter.restart()
        for batch, _ in batches:
            for hook in self.hooks:
                hook.before_step(self.step + 1, self.state)
            self.state, results = update(self.state, batch)
            self.step += 1
            self.position = min(self.position + self.data.batch_size, self.stop or sys.maxsize)
            metrics = self.meter.add(self.host_metrics, results)
            self.is_stopping = stop.is_due()
            yield metrics
            if self.is_stopping or self.is_finished:
                console.say(f"train, step {self.step}:  {hooks.status(self.meter.drain())}")
                return
            self.meter.resume()
        self.save()
        raise UserError(
            f"The training set ended after step {self.step}. It must repeat without end."
        )

    def _after_step(self, metrics: StepMetrics) -> None:
        """If a hook raises, a checkpoint that is due is still saved."""
        failure = None
        for hook in self.hooks:
            try:
                if failure is None or hook.runs_after_a_failure:
                    self._take_state(hook, hook.after_step(self.step, metrics, self.state))
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure

    def _take_state(self, hook: Hook, returned: object) -> None:
        if isinstance(returned, TrainState):
            self.state = returned
        elif returned is not None:
            raise UserError(f"{type(hook).__name__}.after_step must return None or a new state.")

    def _stop(self) -> Record:
        console.say(f"Asked to stop: saving step {self.step}.")
        self.save()
        self.checkpointer.wait()
        raise Preempted(f"Stopped, with step {self.step} saved. Run the same command to go on.")

    def _built_in_hooks(self) -> list[Hook]:
        """In the order in which they run."""
        keeps_best, interval = self.best.is_wanted, self.experiment.eval_interval_steps
        passes = (
            ([] if keeps_best else self.evaluations, interval),
            (self.decodings, self.decode_interval),
        )
        return [
            Profiler(self.launch.runtime.profile_steps, self.job.summaries / "train"),
            hooks.ShowProgress(self),
            *([hooks.KeepBest(self)] if keeps_best else []),
            hooks.WriteSummaries(self),
            *([hooks.WriteRollouts(self)] if self.rollouts else []),
            *self.trackers,
            hooks.SaveCheckpoints(self),
            *(hooks.RunPasses(self, each, every) for each, every in passes if each),
        ]
