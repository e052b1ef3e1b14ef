"""Each workload's unbroken run, which a job with faults must equal."""

import dataclasses
import functools
import pathlib
import shutil

import results
import sandbox
from launches import Launch
from results import Results, expect
from sandbox import JOB
from workloads import UNBROKEN, WORKLOADS, Workload


@dataclasses.dataclass
class Reference:
    """What a run without faults gives."""

    results: Results
    last_steps: dict[pathlib.Path, int]
    sweep_table: list[str]
    operations: list[float]
    """The weighted count of each process's file operations."""


@functools.cache
def unbroken(name: str) -> Reference:
    workload = WORKLOADS[name]
    if earlier := workload.reads or workload.needs:
        unbroken(earlier)
    prepare_folder(workload)
    launch = Launch(workload.arguments, workload.processes)
    expect(launch.finish() == {0}, f"{name} fails without any fault:\n{launch.output}")
    shutil.copytree(JOB, UNBROKEN / name)
    return Reference(
        results.observe()[0],
        results.newest_steps(results.checkpoints()),
        results.sweep_table(launch.output),
        [process.progress.operations for process in launch.processes],
    )


def prepare_folder(workload: Workload) -> None:
    sandbox.free_disk()
    shutil.rmtree(JOB, ignore_errors=True)
    if workload.reads:
        shutil.copytree(UNBROKEN / workload.reads, JOB, ignore=shutil.ignore_patterns("eval_*"))
