"""A batch script that is warned before its time limit, saves, and queues itself again."""

import os
import shlex

from ..core import console, files
from ..core.errors import Preempted, UserError
from .commands import own_command, submit
from .plan import Group, LaunchPlan

PROGRAM = "sbatch"


def render(plan: LaunchPlan) -> str:
    return "\n".join(_script(plan, group) for group in plan.groups)


def start(plan: LaunchPlan) -> int:
    after: list[str] = []
    for group in plan.groups:
        job = submit([PROGRAM, "--parsable", *after], _script(plan, group)).partition(";")[0]
        console.result(f"Submitted {group.name} as job {job}; its log is {_log(plan, job)}")
        after = [f"--dependency=after:{job}"]
    return 0


def _script(plan: LaunchPlan, group: Group) -> str:
    profile, cpus = plan.profile, plan.profile.cpus_per_process
    options = {
        "job-name": group.name,
        "nodes": group.nodes,
        "ntasks-per-node": group.processes_per_node,
        "gpus-per-node": profile.gpus_per_node,
        "cpus-per-task": cpus,
        "mem": f"{profile.memory_gb}G" if profile.memory_gb or not cpus else "",
        "time": profile.time_limit,
        "partition": profile.partition,
        "account": profile.account,
        "signal": f"TERM@{profile.grace_seconds}",
        "output": _log(plan, "\0").replace("%", "%%").replace("\0", "%j"),
        "open-mode": "append",
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value]
    directives += ["--requeue", *([] if cpus else ["--exclusive"]), *profile.sbatch_options]
    # The tasks stop together by themselves, so Slurm must not end one because another has exited.
    srun = ["srun", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none", "--export=ALL"]
    srun += [f"--cpus-per-task={cpus}"] if cpus else []
    command = " \\\n  ".join(map(shlex.quote, [*own_command(), *group.arguments]))
    lines = [
        "#!/bin/bash",
        *map(_directive, directives),
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        *(f"export {name}={shlex.quote(value)}" for name, value in plan.environment.items()),
        f"{' '.join(srun)} \\\n  {command}",
        "status=$?",
        f'if [ "$status" = {Preempted.exit_status} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def _directive(option: str) -> str:
    name, equals, value = option.partition("=")
    if not (name.startswith("--") and name.replace("-", "").isalnum()):
        raise UserError(f"An sbatch option looks like --qos=high, not {option!r}.")
    if not value.isprintable() or "\\" in value:
        raise UserError(f"sbatch cannot take a line break or a backslash in {name}: {value!r}.")
    if value and shlex.quote(value) != value:
        value = '"' + value.replace('"', '\\"') + '"'
    return f"#SBATCH {name}{equals}{value}"


def _log(plan: LaunchPlan, job: str) -> str:
    return f"{os.getcwd() if files.is_remote(plan.folder) else plan.folder}/slurm-{job}.log"
