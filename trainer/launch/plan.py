"""What to start, whatever starts it."""

import dataclasses
import re
from typing import Literal

from ml_collections import ConfigDict

from ..config import values
from ..config.runtime import Table
from ..core import files
from ..core.errors import UserError

PROFILE: Table = {
    "launcher": (Literal["local", "slurm", "kubernetes", "jobset"], "local"),
    "name": (str, ""),
    "nodes": (values.Count, 1),
    "processes_per_node": (values.Count, 1),
    "gpus_per_node": (values.Natural, 0),
    "cpus_per_process": (values.Natural, 0),
    "memory_gb": (values.Natural, 0),
    "evaluator": (bool, False),
    "environment": (dict[str, str | int], {}),
    "grace_seconds": (values.Count, 120),
    "time_limit": (str | int, ""),
    "partition": (str, ""),
    "account": (str, ""),
    "sbatch_options": (list[str], []),
    "image": (str, ""),
    "namespace": (str, ""),
    "volume": (str, ""),
    "mount_path": (str, "/data"),
    "service_account": (str, ""),
    "node_selector": (dict[str, str], {}),
    "annotations": (dict[str, str], {}),
    "tolerations": (list[dict[str, str | int]], []),
    "resources": (dict[str, str | int], {}),
    "host_network": (bool, False),
    "capabilities": (list[str], []),
    "tpus_per_node": (values.Natural, 0),
    "slices": (values.Count, 1),
    "max_restarts": (values.Natural, 10),
}
_EVERYWHERE = {"launcher", "evaluator", "environment"}
_CLUSTERS = {"name", "nodes", "gpus_per_node", "cpus_per_process", "memory_gb", "grace_seconds"}
_SLURM = {"time_limit", "partition", "account", "sbatch_options", "processes_per_node"}
_USED = {
    "local": _EVERYWHERE | {"processes_per_node"},
    "slurm": _EVERYWHERE | _CLUSTERS | _SLURM,
    "kubernetes": PROFILE.keys() - _SLURM - {"slices"},
    "jobset": PROFILE.keys() - _SLURM,
}


@dataclasses.dataclass(frozen=True)
class Group:
    """Processes that run one mode together."""

    name: str
    arguments: list[str]
    nodes: int
    processes_per_node: int
    slices: int = 1
    """Of TPUs, each with this many `nodes`."""


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
    """A cluster profile, and the groups of processes to start."""

    profile: ConfigDict
    folder: str
    groups: list[Group]
    """The job itself, then perhaps its evaluator."""

    @property
    def environment(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.profile.environment.items()}


def make_plan(
    profile: ConfigDict, model: str, folder: str, arguments: list[str], evaluator: list[str]
) -> LaunchPlan:
    """`arguments` are the command line of the job, and `evaluator` that of its evaluator."""
    for key, (_, default) in PROFILE.items():
        if profile[key] != default and key not in _USED[profile.launcher]:
            raise UserError(f"--runtime.{key} has no effect with the {profile.launcher} launcher.")
    if profile.slices > 1 and not profile.tpus_per_node:
        raise UserError("--runtime.slices counts TPU slices, so it needs --runtime.tpus_per_node.")
    for variable in profile.environment:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise UserError(f"--runtime.environment: {variable!r} is not a variable's name.")
    plain = re.sub("[^a-z0-9]+", "-", model.lower())[-24:].strip("-0123456789") or "job"
    name = profile.name or f"{plain}-{files.digest(folder, arguments[0])[:6]}"

    def group(name: str, arguments: list[str], nodes: int, processes: int) -> Group:
        devices = nodes * profile.gpus_per_node
        expected = [f"--runtime.expected_devices={devices}"] if devices else []
        if devices or profile.tpus_per_node:
            expected.insert(0, f"--runtime.expected_platform={'gpu' if devices else 'tpu'}")
        return Group(name, [*arguments, f"--job_log_dir={folder}", *expected], nodes, processes)

    job = group(name, arguments, profile.nodes, profile.processes_per_node)
    groups = [dataclasses.replace(job, slices=profile.slices)]
    if profile.evaluator:
        groups.append(group(f"{name}-eval", evaluator, 1, 1))
    return LaunchPlan(profile, folder, groups)
