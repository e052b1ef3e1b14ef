"""Finds the checkpoints that a launch's flags point at, and waits for those still to come."""

import contextlib
import time
from collections.abc import Callable, Generator

from ..checkpoints import format
from ..checkpoints.reader import Checkpoint, locate
from ..core import console
from ..core.errors import RunError, UserError
from ..distributed import processes
from .folder import Job, Launch


class CheckpointFinder:
    """The checkpoints folder that the flags point at, and the step that they name, if any."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.root, self.asked = launch.job.checkpoints, launch.restore_checkpoint_step
        """A number, `best`, `latest` or None."""
        if launch.restore_checkpoint_dir:
            self.root, step = locate(launch.restore_checkpoint_dir)
            if None not in (step, self.asked) and step != self.asked:
                raise UserError(
                    f"--restore_checkpoint_dir names step {step}, "
                    f"but --restore_checkpoint_step names {self.asked}."
                )
            self.asked = self.asked if step is None else step
        self.named_step = self.asked if isinstance(self.asked, int) else None
        self.job = Job(self.root.parent)

    def steps(self) -> list[int]:
        return processes.on_leader(lambda: format.list_steps(self.root))

    def open(self, step: int, verify: bool = True) -> Checkpoint:
        checkpoint = Checkpoint(format.step_folder(self.root, step))
        if verify:
            checkpoint.verify(processes.exchange)
        return checkpoint

    def newest(
        self, on_damage: Callable[[int], None] = lambda step: None, verify: bool = True
    ) -> Checkpoint:
        """The named step, for which nothing else will do, or the newest intact one."""
        steps = self.steps()
        if not steps or self.named_step not in (None, *steps):
            raise self.missing(steps)
        if self.named_step is not None:
            return self.open(self.named_step, verify)
        for step in reversed(steps):
            try:
                return self.open(step, verify)
            except format.Damaged as damage:
                console.say(f"{damage} Looking for an earlier one.")
                on_damage(step)
        raise RunError(f"Every checkpoint in {self.root} is damaged.")

    def choose(self, prefer_best: bool, verify: bool = True) -> tuple[Checkpoint, format.Manifest]:
        """The step that was asked for or else, if preferred and kept, the best; otherwise the
        newest. With it comes the manifest that has the user's latest overrides."""
        if self.asked == "best" or (prefer_best and self.asked is None):
            with console.muted():
                latest = self.newest(verify=False).manifest
            best = latest.best or {}
            is_wanted = self.asked or latest.knobs.get("save_best")
            if is_wanted and best.get("step") in self.steps():
                return self._open_best(latest, verify), latest
            if self.asked:
                raise UserError(
                    f"{self.root} has kept no best step. Train with --fdl.save_best=true for that."
                )
            if is_wanted and best and verify:
                console.say(f"The best step, {best['step']}, is gone, so the newest is used.")
        checkpoint = self.newest(verify=verify)
        return checkpoint, checkpoint.manifest

    def _open_best(self, latest: format.Manifest, verify: bool) -> Checkpoint:
        assert latest.best
        other = "--restore_checkpoint_step=latest takes the newest."
        try:
            checkpoint = self.open(latest.best["step"], verify)
        except format.Damaged as damage:
            raise RunError(f"{damage} It is the best step; {other}") from None
        if verify:
            score = f"{latest.knobs.get('best_metric')} {latest.best['value']:.4f}"
            console.say(f"Using the best step, {checkpoint.step} ({score}); {other}")
        return checkpoint

    def missing(self, steps: list[int]) -> UserError:
        if steps:
            return UserError(
                f"{self.root} has no step {self.named_step}. Its steps are {steps[-20:]}."
            )
        return UserError(
            f"There is no checkpoint in {self.root}. Train first, or point --job_log_dir or "
            "--restore_checkpoint_dir at a job that has one."
        )

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a live trainer from pruning while a step is chosen and read."""
        is_live = processes.is_leader() and self.job.training_finished() is False
        return self.job.followed(lambda: -1) if is_live else contextlib.nullcontext()

    def follow(self) -> Generator[int]:
        """Every step, oldest first, as it appears, until the trainer has finished."""
        runtime, last = self._launch.runtime, -1
        if not (self.root if self._launch.restore_checkpoint_dir else self.job.folder).exists():
            raise self.missing([])

        def look() -> tuple[bool, list[int], object, float]:
            finished = self.job.training_finished()  # Before listing, so no last step slips by.
            steps = format.list_steps(self.root)
            is_copy = finished is None and bool(steps or self._launch.restore_checkpoint_dir)
            return finished or is_copy, steps, self.job.trainer_heartbeat(), time.monotonic()

        with contextlib.ExitStack() as stack:
            finished, steps, last_heartbeat, heard_at = processes.on_leader(look)
            if not finished and processes.is_leader():
                stack.enter_context(self.job.followed(lambda: last))
                console.say(f"Following {self.job.folder}")
            while True:
                finished, steps, heartbeat, now = processes.on_leader(look)
                if heartbeat != last_heartbeat:
                    last_heartbeat, heard_at = heartbeat, now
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
                        f"No sign of a trainer in {self.job.folder} for "
                        f"{runtime.follow_timeout_seconds:g} s "
                        "(--runtime.follow_timeout_seconds), and training has not finished."
                    )
                else:
                    time.sleep(runtime.poll_seconds)
