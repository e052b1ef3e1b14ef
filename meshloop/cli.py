"""The command line: from flags to a mode, and from its outcome to an exit status."""

import errno
import functools
import gc
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import flags
from .trainer.backends import startup
from .trainer.config import values
from .trainer.config.help import sentence_for
from .trainer.config.runtime import make_runtime
from .trainer.core import code, files, imports
from .trainer.core.errors import Preempted, RunError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_PROCESSES = "meshloop.trainer.distributed.processes"  # It loads JAX, so it may not be there yet.
_HELP = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


def main() -> None:
    gc.set_threshold(50_000)  # Imports and tracing make many objects, and little garbage.
    imports.own_process()
    status, reason = _outcome(sys.argv[1:], _stop_at_signals)
    if status not in (0, Preempted.exit_status) and _is_in_cluster():
        _leave(reason, status)  # An orderly exit would wait for peers that wait for this one.
    gc.freeze()  # Or Python would spend half a second collecting at its exit.
    sys.exit(_report(status, reason))


def run(arguments: list[str]) -> int:
    """The command line inside another program, whose signals and exit it leaves alone."""
    return _report(*_outcome(arguments, lambda: None))


def _report(status: int, reason: str) -> int:
    if reason:
        print(f"meshloop: {reason}", file=sys.stderr)
    return status


def _outcome(arguments: list[str], before_a_loop: Callable[[], None]) -> tuple[int, str]:
    try:
        return _dispatch(arguments, before_a_loop), ""
    except RunError as error:
        return error.exit_status, str(error)
    except KeyboardInterrupt:
        return 1, "interrupted."
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _drop_closed_output():
            return 128 + signal.SIGPIPE, ""
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            return 1, str(error)
        if _is_in_cluster():
            time.sleep(1)  # If a peer's death broke a collective, the news of that comes first.
        traceback.print_exc()
        return 1, f"{type(error).__name__}: {error}".partition("\n")[0]


def _drop_closed_output() -> bool:
    """Whether the reader of the output has left, as `head` does. Nothing more is sent to it."""
    pipe = select.poll()
    pipe.register(1, select.POLLERR)
    if is_closed := bool(pipe.poll(0)):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return is_closed


def _stop_at_signals() -> None:
    """Outside the training loop, which has its own handlers, there is nothing left to save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            number,
            lambda *_: _leave("Stopped. Run the same command to go on.", Preempted.exit_status),
        )


def _is_in_cluster() -> bool:
    return _PROCESSES in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _leave(reason: str, status: int) -> None:
    files.remove_drafts()
    if leave := getattr(sys.modules.get(_PROCESSES), "leave", None):
        leave(reason, status)
    os._exit(status)


def _dispatch(arguments: list[str], before_a_loop: Callable[[], None]) -> int:
    wants_help = not arguments or _HELP.intersection(arguments)
    if wants_help and not any(argument.startswith(("--model", "--exp=")) for argument in arguments):
        print(flags.usage())
        return 0
    command = flags.parse([argument for argument in arguments if argument not in _HELP])
    given = dict(command.flags)
    if command.mode in ("status", "compare"):
        return _report_on_jobs(command.mode, given)
    runtime = make_runtime(None if command.mode == "launch" else command.runtime)
    if command.mode in (*flags.LOOPS, "serve", "export", "verify"):
        before_a_loop()
    is_fresh = "jax" not in sys.modules
    if command.mode == "verify" and is_fresh:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    if runtime.tune_allocator:  # Decoding frees more in loading than its steps ever ask for.
        startup.tune_allocator(command.mode not in ("decode", "decode_once", "serve"))
    from . import registry

    for module in given.pop("module", ()):
        registry.load_module(module)
    if command.mode == "list":
        models = registry.registered()
        for name, model in models.items():
            summary = (model.__doc__ or "").strip().partition("\n")[0]
            print(f"{name:{max(map(len, models))}}  {summary}".rstrip())
        return 0

    experiment: Any = "model" in given and registry.get_model(given.pop("model"))()
    for name, text in command.knobs.items():
        # Paxml spells knobs in capitals.
        experiment.set_from_text(name if name in experiment.knobs() else name.lower(), text)
    if wants_help:
        order = type(experiment).__mro__.index  # Its own knobs first, and then the more general.
        for name, knob in sorted(experiment.knobs().items(), key=lambda x: order(x[1].owner)):
            setting = f"--fdl.{name}={getattr(experiment, name)!r}"
            print(f"{setting:48} {values.describe(knob.kind)}")
            if sentence := sentence_for(type(experiment), name):
                print(f"    {sentence}")
        return 0
    if command.mode == "launch":
        from .launching import launch

        return launch(experiment, command)

    if command.mode == "serve":
        from .serving import serve

        serve(experiment, runtime=runtime, **given)
        return 0
    if given.get("compile") and is_fresh:
        from .trainer.tools.planning import simulate_devices

        simulate_devices(experiment, given.get("num_devices"))

    from . import api

    modes: dict[str, Any] = {
        "train": api.train_and_evaluate,
        "eval": api.evaluate,
        "decode_once": functools.partial(api.decode, once=True),
        "sweep": functools.partial(api.sweep, space=command.space),
    }
    mode = modes.get(command.mode) or getattr(api, command.mode)
    mode(experiment, runtime=runtime, started_at=code.launched_at(), **given)
    return 0


def _report_on_jobs(mode: str, given: dict[str, Any]) -> int:
    """These read only files, so they load JAX only to look a model's name up."""
    from . import reports

    model, modules = given.pop("model", None), given.pop("module", ())
    if mode == "compare":
        reports.compare(given.pop("jobs", ""), **given)
        return 0
    if "job_log_dir" not in given:
        from . import registry

        for module in modules:
            registry.load_module(module)
        given["job_log_dir"] = os.path.join("runs", registry.get_model(model).qualified_name())
    reports.status(**given)
    return 0
