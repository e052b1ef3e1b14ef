"""The command line: from flags to a mode, and from its outcome to an exit status."""

import contextlib
import errno
import os
import sys
import time
import traceback

from . import flags, registry
from .trainer.backends import startup
from .trainer.core import values
from .trainer.core.errors import RunError
from .trainer.core.runtime import make_runtime

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_HELP = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


def main() -> None:
    status = run(sys.argv[1:])
    jax = sys.modules.get("jax")
    if status not in (0, 75) and jax and jax.distributed.is_initialized():
        # An orderly exit would wait for peers that are waiting for this process.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def run(arguments: list[str]) -> int:
    try:
        _dispatch(arguments)
    except RunError as error:
        print(f"meshloop: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("meshloop: interrupted.", file=sys.stderr)
        return 1
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            print(f"meshloop: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    wants_help = not arguments or _HELP.intersection(arguments)
    if wants_help and not any(argument.startswith(("--model", "--exp=")) for argument in arguments):
        print(flags.usage())
        return
    command = flags.parse([argument for argument in arguments if argument not in _HELP])
    given, runtime = dict(command.flags), make_runtime(command.runtime)
    if runtime.tune_allocator:
        startup.tune_allocator()
    for module in given.pop("module", ()):
        registry.load_module(module)
    if command.mode == "list":
        for name, model in registry.registered().items():
            summary = (model.__doc__ or "").strip().partition("\n")[0]
            print(f"{name:20} {summary}".rstrip())
        return

    experiment = registry.get_model(given.pop("model"))()
    for name, text in command.knobs.items():
        # Paxml spells knobs in capitals.
        experiment.set_from_text(name if name in experiment.knobs() else name.lower(), text)
    if wants_help:
        for name, knob in experiment.knobs().items():
            print(
                f"--fdl.{name}={getattr(experiment, name)!r}".ljust(48), values.describe(knob.kind)
            )
        return

    from . import api

    if command.mode == "decode_once":
        given["once"] = True
    modes = {"train": api.train_and_evaluate, "eval": api.evaluate, "export": api.export}
    modes.get(command.mode, api.decode)(
        experiment, runtime=runtime, started_at=_launched_at(), **given
    )  # type: ignore[operator]


def _launched_at() -> float:
    """When this process began, imports included."""
    with contextlib.suppress(OSError, AttributeError), open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
        return (
            time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
        )
    import psutil

    return psutil.Process().create_time()
