"""Several processes on this machine, connected over loopback."""

import os
import shlex
import signal
import socket
import subprocess
import time
from typing import Any

from ..core.errors import Preempted
from ..distributed.cluster import gpu_share
from .commands import own_command
from .plan import Group, LaunchPlan

PROGRAM = None
_SECONDS_TO_FOLLOW_A_FAILURE = 15


def render(plan: LaunchPlan) -> str:
    return "".join(
        shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *command])
        + "\n"
        for group in plan.groups
        for variables, command in _commands(plan, group)
    )


def start(plan: LaunchPlan) -> int:
    """Waits for the processes, and returns the job's exit status."""
    processes: list[subprocess.Popen[bytes]] = []

    def pass_on(*signalled: Any) -> None:
        for process in processes:
            process.terminate()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    for group in plan.groups:
        for variables, command in _commands(plan, group):
            processes.append(subprocess.Popen(command, env=os.environ | variables))

    # A failed evaluator leaves training alone. After any other ending, the rest should follow.
    job, deadline = processes[: plan.groups[0].processes_per_node], float("inf")
    while None in [process.poll() for process in processes]:
        if any(process.returncode for process in job):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)
        if time.monotonic() > deadline:
            for process in processes:
                process.kill()
        time.sleep(0.05)
    statuses = {p.returncode for p in job} - {0} or {p.returncode for p in processes} - {0} or {0}
    return next((status for status in (2, 0, Preempted.exit_status) if statuses == {status}), 1)


def _commands(plan: LaunchPlan, group: Group) -> list[tuple[dict[str, str], list[str]]]:
    count, commands = group.processes_per_node, []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for index in range(count):
        variables = plan.environment
        if gpus := gpu_share(os.environ | variables, index, count):
            variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, gpus))
        if len(plan.groups) > 1:  # The evaluator shares the devices.
            variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        place = [f"--server_addr={address}", f"--num_hosts={count}", f"--host_idx={index}"]
        commands.append((variables, [*own_command(), *group.arguments, *place]))
    return commands
