"""The `launch` mode: the same command line, run elsewhere."""

import os
import runpy
import sys
from typing import Any

from ml_collections import ConfigDict

from . import flags
from .configs.clusters import PROFILES
from .trainer.config.experiment import Experiment
from .trainer.config.runtime import SETTINGS, make_runtime
from .trainer.core import files
from .trainer.core.errors import UserError, unknown
from .trainer.job.folder import Job
from .trainer.launch import commands, kubernetes, local, slurm
from .trainer.launch.plan import PROFILE, make_plan

_LAUNCHERS: dict[str, Any] = {
    "local": local,
    "slurm": slurm,
    "kubernetes": kubernetes,
    "jobset": kubernetes,
}


def launch(experiment: Experiment, command: flags.Command) -> int:
    """Returns the exit status: the job's own if it ran here."""
    given = dict(command.flags)
    mode, dry_run = given.pop("launch_mode", "train"), given.pop("dry_run", False)
    settings = _profile(given.pop("cluster", "local")) | command.runtime
    profile = make_runtime(settings, SETTINGS | PROFILE)
    if profile.evaluator and mode != "train":
        raise UserError(f"An evaluator follows a trainer, not --launch_mode={mode}.")
    launcher, name = _LAUNCHERS[profile.launcher], experiment.qualified_name()
    folder = given.pop("job_log_dir", None) or f"runs/{name}"
    if launcher is not kubernetes and not files.is_remote(folder):
        folder = os.path.abspath(os.path.expanduser(folder))

    runtime = {key: str(value) for key, value in settings.items() if key in SETTINGS}
    shared: dict[str, Any] = {
        key: given[key] for key in ("model", "module", "tfds_data_dir") if key in given
    }
    # The evaluator has one node, whatever mesh the trainer's nodes form.
    knobs = command.knobs | {"mesh": "{'fsdp': -1}", "dcn_mesh": "None"}
    plan = make_plan(
        profile,
        name,
        folder,
        flags.Command(mode, given, command.knobs, runtime, command.space).arguments(),
        flags.Command("eval", shared, knobs, runtime).arguments(),
    )
    text = launcher.render(plan)
    if dry_run:
        sys.stdout.write(text)
        return 0
    if launcher.PROGRAM:
        commands.require(launcher.PROGRAM)
    if launcher is slurm or (profile.evaluator and (launcher is local or files.is_remote(folder))):
        Job(folder).create()
    return launcher.start(plan)


def _profile(name: str) -> dict[str, Any]:
    if name in PROFILES:
        return PROFILES[name].to_dict()
    if not name.endswith(".py"):
        raise unknown("cluster", name, PROFILES, f"Name a file, or one of {', '.join(PROFILES)}.")
    get_config = os.path.isfile(name) and runpy.run_path(name).get("get_config")
    if not get_config:
        raise UserError(f"--cluster: {name} must be a Python file that defines get_config().")
    return ConfigDict(get_config()).to_dict()
