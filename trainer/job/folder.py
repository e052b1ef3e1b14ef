"""The job folder, and the signs of life that trainers and followers leave in it."""

import contextlib
import dataclasses
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from etils import epath
from ml_collections import ConfigDict

from ..config.values import Natural
from ..core import files, locks, threads
from ..core.errors import Preempted, RunError, UserError
from ..core.hook import Hook

Step = Natural | Literal["best", "latest"]
_FOLLOWER_SILENCE_SECONDS = 60


class Job:
    """The paths in a job folder, its lock, and the heartbeats of the processes that use it."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = files.resolve(folder)
        self.checkpoints = self.folder / "checkpoints"
        self.summaries = self.folder / "summaries"
        self.status = self.folder / "status"
        self.progress: dict[str, Any] = {}
        """What the trainer's heartbeat tells."""
        self._heartbeat_seconds = (
            locks.BUCKET_HEARTBEAT_SECONDS if files.is_remote(self.folder) else 0.5
        )

    def create(self) -> None:
        try:
            files.make_folder(self.status)
        except OSError as error:
            raise UserError(
                f"Cannot create the job folder {self.folder}: {error.strerror}."
            ) from None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this trainer."""

        def refuse() -> None:
            other = self.trainer_heartbeat()
            who = f" (process {other['pid']} on {other['host']})" if other else ""
            raise UserError(
                f"Another trainer{who} is using {self.folder}. "
                "Stop it, or choose another --job_log_dir."
            )

        self.create()
        path = self.status / "trainer.json"
        with locks.locked(self.status / "trainer.lock", refuse):
            try:
                with self._heartbeat(path, lambda: self.progress | {"ended": False}):
                    yield
            finally:
                self._beat(path, self.progress | {"ended": True})

    @contextlib.contextmanager
    def recording_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, Preempted):
                reason = (
                    str(error)
                    if isinstance(error, RunError)
                    else f"{type(error).__name__}: {error}"
                )
                with contextlib.suppress(OSError):
                    mark = {
                        "finished": self.training_finished(),
                        "failure": reason.partition("\n")[0],
                    }
                    files.write_checked_json(self.status / "training.json", mark)
            raise

    def trainer_heartbeat(self) -> dict[str, Any]:
        """Changes for as long as a trainer lives."""
        return files.read_checked_json(self.status / "trainer.json")

    def mark_training(self, finished: bool) -> None:
        files.write_checked_json(self.status / "training.json", {"finished": finished})

    def training_finished(self) -> bool | None:
        """None if no trainer has said."""
        return files.read_checked_json(self.status / "training.json").get("finished")

    @contextlib.contextmanager
    def followed(self, last_read: Callable[[], int]) -> Iterator[None]:
        """Asks the trainer to keep the steps after `last_read`, while this process lives."""
        path = self.status / f"follower-{uuid.uuid4().hex[:8]}.json"
        try:
            with self._heartbeat(path, lambda: {"last_read": last_read()}):
                yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)

    def is_awaited(self, step: int) -> bool:
        followers = [
            files.read_checked_json(path) for path in files.matching(self.status, "follower-*.json")
        ]
        recent = time.time() - _FOLLOWER_SILENCE_SECONDS
        return any(f and f["time"] > recent and f["last_read"] < step for f in followers)

    @contextlib.contextmanager
    def _heartbeat(self, path: epath.Path, content: Callable[[], dict[str, Any]]) -> Iterator[None]:
        self._beat(path, content())
        with threads.repeating(
            lambda: self._beat(path, content()), self._heartbeat_seconds, "heartbeat"
        ):
            yield

    def _beat(self, path: epath.Path, content: dict[str, Any]) -> None:
        # A full or read-only disk is for the real work to report.
        with contextlib.suppress(OSError):
            sender = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
            files.write_checked_json(path, sender | content, durable=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """How this process was invoked: what the flags say, as against what the experiment does."""

    job: Job
    runtime: ConfigDict
    started_at: float
    restore_checkpoint_dir: str | None = None
    restore_checkpoint_step: Step | None = None
    recompute: bool = False
    eval_on_test: bool = False
    decode_during_train: bool = False
    checkpoint_todelete_subdir: str | None = None
    allow_config_change: bool = False
    hooks: Sequence[Hook] = ()
