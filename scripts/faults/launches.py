"""Runs the real command line in forked processes, and pauses one at a chosen file operation.

Forking spares each launch the imports, which take longer than a tiny job does.
"""

import atexit
import ctypes
import gc
import importlib
import itertools
import math
import mmap
import os
import pathlib
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from results import expect
from sandbox import JOB

_LIBRARIES = ("meshloop.api", "meshloop.cli", "meshloop.trainer.job.events", "orbax.checkpoint")
_LIBRARIES += ("filelock", "grain", "tokenizers", "safetensors.numpy", "pyarrow.parquet")
_LIBRARIES += ("meshloop.configs.hf", "meshloop.configs.lm", "meshloop.configs.vision")
_LIBRARIES += ("fiddle.printing", "pandas", "psutil")
_LIBRARIES += (
    "transformers.models.auto.configuration_auto",
    "transformers.tokenization_utils_base",
)
_LIBRARIES += ("transformers.generation.configuration_utils", "huggingface_hub.repocard")
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1"}
_ENVIRONMENT |= {"TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true", "OPENBLAS_NUM_THREADS": "1"}
_ENVIRONMENT |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # Compiling takes longer than running.
_ENVIRONMENT |= {"JE_ARROW_MALLOC_CONF": "background_thread:false"}  # No thread before a fork.
_PATIENCE_SECONDS = 60
_PR_SET_PDEATHSIG = 1
_WEIGHTS = {"read": 0.1, "os.mkdir": 0.2, "os.remove": 0.3, "write": 1.0, "os.rename": 1.0}
"""How much each operation draws faults. Most are to land around the writes."""


def import_libraries() -> None:
    os.environ |= _ENVIRONMENT
    from meshloop.trainer.core import imports

    with imports.hidden("torch"), imports.quiet_transformers():
        for name in _LIBRARIES:
            importlib.import_module(name)
    gc.freeze()  # Or each child would copy every page while it collects.


class _Progress(ctypes.Structure):
    _fields_ = (
        ("operations", ctypes.c_double),
        ("has_returned", ctypes.c_bool),
        ("last", ctypes.c_char * 200),
    )


class Process:
    """One run of the command line. It pauses once its weighted operations reach `pause_at`."""

    def __init__(self, arguments: Sequence[str], log: pathlib.Path, pause_at: float) -> None:
        self.progress = _Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Progress)))
        self.status: int | None = None
        self.is_paused, self._log, self._pause_at = False, log, pause_at
        log.write_bytes(b"")
        self.pid = os.fork()
        if not self.pid:
            self._run(arguments)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def has_ended(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                self.is_paused = True
            elif pid:
                self.status, self.is_paused = os.waitstatus_to_exitcode(status), False
        return self.status is not None

    def send(self, number: int) -> None:
        if not self.has_ended():
            os.kill(self.pid, number)

    def resume(self) -> None:
        self.send(signal.SIGCONT)
        self.is_paused = False

    def _run(self, arguments: Sequence[str]) -> NoReturn:
        status: Any = 1
        try:
            from meshloop import cli

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # It ends with its parent.
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.argv, self._folder = ["meshloop", *arguments], str(JOB.absolute())
            sys.addaudithook(self._count)
            try:
                cli.main()
            except SystemExit as ending:
                status = ending.code
            self.progress.has_returned = True
            # What Python does at its exit, without returning into the parent's code.
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _count(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            event = "write" if details[2] & (os.O_WRONLY | os.O_RDWR) else "read"
        if event not in _WEIGHTS or not (path := str(details[0])).startswith(self._folder):
            return
        if threading.current_thread().name == "heartbeat":  # It follows the clock, not the work.
            return
        self.progress.operations += _WEIGHTS[event]
        if self.progress.operations >= self._pause_at:
            self._pause_at = math.inf
            self.progress.last = f"{event} {path.removeprefix(self._folder)}".encode()[:199]
            signal.raise_signal(signal.SIGSTOP)


class Launch:
    """The processes of one command. The one numbered `victim` may be paused."""

    def __init__(
        self,
        arguments: Sequence[str],
        count: int,
        victim: int = 0,
        pause_at: float = math.inf,
        name: str = "launch",
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = [f"--server_addr=127.0.0.1:{probe.getsockname()[1]}", f"--num_hosts={count}"]
        self.arguments = arguments
        self.processes = [
            Process(
                [*arguments, *place, f"--host_idx={index}"] if count > 1 else arguments,
                pathlib.Path(f"{name}_{index}.log"),
                pause_at if index == victim else math.inf,
            )
            for index in range(count)
        ]
        self.victim = self.processes[victim]

    @property
    def output(self) -> str:
        return "".join(process.output for process in self.processes)

    def has_ended(self) -> bool:
        return all(process.has_ended() for process in self.processes)

    def pause(self, delay: float) -> bool:
        """Stops the victim `delay` seconds after its operation. False if its work is over."""
        self.wait_until(lambda: self.victim.has_ended() or self.victim.is_paused)
        if delay and self.victim.is_paused:
            self.victim.resume()
            time.sleep(delay)
            self.victim.send(signal.SIGSTOP)
            self.wait_until(lambda: self.victim.has_ended() or self.victim.is_paused)
        return self.victim.is_paused and not self.victim.progress.has_returned

    def finish(self) -> set[int | None]:
        """Returns the exit statuses."""
        self.victim.resume()
        self.wait_until(self.has_ended)
        return {process.status for process in self.processes}

    def kill(self) -> None:
        for process in self.processes:
            process.send(signal.SIGKILL)
        self.finish()

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for tries in itertools.count(1):
            if condition():
                return
            if time.monotonic() > deadline:
                expect(False, f"it hangs:\n{self.output}")
            time.sleep(min(0.001 * tries, 0.01))
