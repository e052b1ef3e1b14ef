"""A seeded sample of the faults that scripts/faults inflicts."""

import subprocess
import sys

import pytest
from support import ROOT

WORKLOADS = ("train", "dpo", "grpo", "eval", "decode", "infer", "export", "sweep")


@pytest.mark.extended
def test_faults_lose_nothing_and_leave_no_wrong_result():
    flags = "--seed=10", "--faults=15", "--faults_in_a_job=2", "--cover", "--workloads", *WORKLOADS
    run = subprocess.run(
        [sys.executable, ROOT / "scripts/faults", *flags], capture_output=True, text=True
    )
    if "needs root or user namespaces" in run.stderr:
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = map(str.split, run.stdout.splitlines())
    landed = [[int(count) for count in row[1:-1]] for row in rows if row[0] in WORKLOADS]
    assert len(landed) == len(WORKLOADS)
    assert all(map(any, landed)), f"A workload had no fault:\n{run.stdout}"
    assert all(map(any, zip(*landed, strict=True))), f"A kind never landed:\n{run.stdout}"
