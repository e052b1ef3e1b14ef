"""From a Python call's model, folder and flags to what the loops take."""

import copy
import os
import time
from typing import Any

from . import registry
from .trainer.backends import startup
from .trainer.config import values
from .trainer.config.experiment import Experiment
from .trainer.config.runtime import make_runtime
from .trainer.core import console
from .trainer.core.errors import unknown
from .trainer.core.protocols import Assets
from .trainer.distributed import cluster, processes
from .trainer.job.folder import Job, Launch, Step
from .trainer.job.history import experiment_of
from .trainer.kernels import target

Model = str | Experiment | type[Experiment] | None
"""None is the experiment that trained in the job folder."""
Folder = str | os.PathLike[str] | None

_PLACE_FLAGS = ("server_addr", "num_hosts", "host_idx")
_SHARED_FLAGS = (
    "restore_checkpoint_dir",
    "restore_checkpoint_step",
    "tfds_data_dir",
    "jax_profiler_port",
    *_PLACE_FLAGS,
    "runtime",
    "started_at",
)
_FORMAT_FLAGS = ("multi_host_checkpointing", "maybe_use_persistence_checkpointing")


def begin(
    model: Model, job_log_dir: Folder, flags: dict[str, Any], own_flags: tuple[str, ...] = ()
) -> tuple[Experiment, Launch]:
    """Sets up this process and joins its cluster. Returns a copy of the experiment, which the
    loops may change, and the launch's settings."""
    known = (*_SHARED_FLAGS, *_FORMAT_FLAGS, *own_flags)
    for name in flags.keys() - set(known):
        raise unknown("flag", name, known, "Knobs go to the experiment, as in Quickstart(seed=1).")
    model = model or experiment_of(job_log_dir, flags.get("restore_checkpoint_dir"))
    found = registry.get_model(model) if isinstance(model, str) else model
    experiment = found() if isinstance(found, type) else copy.deepcopy(found)
    experiment.use_assets(Assets())
    flags = {name: value for name, value in flags.items() if value is not None}
    if "tfds_data_dir" in flags:
        experiment.tfds_data_dir = flags.pop("tfds_data_dir")
    if "restore_checkpoint_dir" in flags:
        flags["restore_checkpoint_dir"] = os.fspath(flags["restore_checkpoint_dir"])
    values.check("restore_checkpoint_step", flags.get("restore_checkpoint_step"), Step | None)
    runtime = make_runtime(flags.pop("runtime", None))

    place = cluster.from_flags(*(flags.pop(name, None) for name in _PLACE_FLAGS))
    if place is None and runtime.detect_cluster:
        place = cluster.detect(os.environ)
    startup.take_usable_memory()
    processes.connect(place, runtime)
    startup.use_compile_cache(runtime)
    target.allow_cpu_kernels(runtime.cpu_kernels)
    if port := flags.pop("jax_profiler_port", None):
        startup.start_profiler(port)
    if given := [f"--{name}" for name in _FORMAT_FLAGS if flags.pop(name, False)]:
        console.say(
            f"{' and '.join(given)}: no effect. "
            "There is one checkpoint format, which every process writes."
        )
    job = Job(job_log_dir or os.path.join("runs", experiment.qualified_name()))
    return experiment, Launch(job=job, runtime=runtime, **{"started_at": time.time(), **flags})


def begin_with_knobs(
    model: Model, job_log_dir: Folder, given: dict[str, Any]
) -> tuple[Experiment, Launch]:
    """Keywords that are not flags set knobs."""
    flags = {name: value for name, value in given.items() if name in _SHARED_FLAGS}
    experiment, launch = begin(model, job_log_dir, flags)
    for name in given.keys() - flags.keys():
        setattr(experiment, name, given[name])
    return experiment, launch
