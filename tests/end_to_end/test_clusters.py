"""Real Slurm, real Open MPI and a storage emulator. `scripts/test-isolated` runs these."""

import contextlib
import json
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import pytest
from support import ROOT, finish, free_port, losses, metrics, run, start, steps

pytestmark = pytest.mark.isolated

RUN = ("--model=Tiny", "--fdl.num_train_steps=400", "--fdl.save_interval_steps=100")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1
MpiDefault=none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP
"""


@pytest.fixture(scope="module", autouse=True)
def _only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("these run only where no other host can be reached")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = tmp_path_factory.mktemp("unbroken")
    run("--mode=launch", *RUN, f"--job_log_dir={job}")
    return job


def say(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def daemon(*command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.fixture
def slurm(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pathlib.Path(folder, "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        pathlib.Path(folder, "key").write_bytes(os.urandom(64))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        paths = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(daemon("munged", "-F", "--force", f"--socket={folder}/munge", *paths))
        until(pathlib.Path(folder, "munge").exists)
        stack.enter_context(daemon("slurmctld", "-D"))
        stack.enter_context(daemon("slurmd", "-D"))
        stack.callback(say, "scancel", "--partition=main")
        until(lambda: say("sinfo", "-h", "-o%T") == "idle")
        yield


def test_a_slurm_job_is_signalled_requeued_and_ends_on_the_unbroken_curve(slurm, unbroken):
    job = pathlib.Path('a "job" at 100%')
    sizes = "--runtime.processes_per_node=2", "--runtime.cpus_per_process=1"
    launch = "--mode=launch", "--cluster=slurm", "--runtime.evaluator=true", f"--job_log_dir={job}"
    trainer, evaluator = re.findall(r"as job (\d+)", run(*launch, *RUN, *sizes))
    until(lambda: steps(job))
    say("scancel", "--signal=TERM", trainer)  # What --signal does before the time limit.
    until(lambda: not say("squeue", "-h"))
    log = (job / f"slurm-{trainer}.log").read_text()
    assert "in 2 processes" in log and "Resuming" in log, log
    for number, restarts in ((trainer, 1), (evaluator, 0)):
        state = say("scontrol", "show", "job", number)
        assert "JobState=COMPLETED" in state and f"Restarts={restarts}" in state
    assert losses(job) == losses(unbroken)
    assert metrics(job, "eval_test_validation")[-1]["step"] == 400


def test_open_mpi_needs_no_flag(unbroken):
    mpirun = [shutil.which("mpirun"), "-n", "2", "--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated", "--bind-to", "none"]
    assert "in 2 processes" in run(*RUN, "--job_log_dir=job", under=mpirun)
    assert losses("job") == losses(unbroken)


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    variables = dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), address)
    variables |= {"FSSPEC_GCS_TOKEN": "anon", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous"}
    variables |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def call(path, data=None):
        request = urllib.request.Request(address + path, data, {"Content-Type": "text/plain"})
        return urllib.request.urlopen(request).read()

    with daemon(sys.executable, ROOT / "tests/bucket_emulator.py", str(port)):
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield call


def test_a_job_and_its_data_live_in_a_bucket(bucket):
    def upload(name, content):
        bucket(f"/upload/storage/v1/b/bucket/o?uploadType=media&name={name}", content)

    def rows(name):
        content = bucket(f"/download/storage/v1/b/bucket/o/job/{name}?alt=media")
        return [json.loads(line) for line in content.splitlines()]

    text = b"The quick brown fox jumps over the lazy dog. " * 40
    pathlib.Path("a.txt").write_bytes(text)
    upload("data/a.txt", text)
    knobs = "--model=Tiny", "--fdl.save_max_to_keep=2", "--fdl.save_keep_interval_duration=None"
    run(*knobs, "--fdl.train_files=a.txt", "--job_log_dir=local", "--eval_on_test")
    remote = *knobs, "--job_log_dir=gs://bucket/job"
    run(*remote, "--fdl.train_files=gs://bucket/data/*.txt")
    upload("job/checkpoints/checkpoint_00000006/assets.json", b"{ }")
    assert "Resuming at step 4" in run(*remote)
    for process in [start(*remote, f"--mode={mode}") for mode in ("eval", "decode_once")]:
        finish(process)
    assert [row["loss"] for row in rows("summaries/train/metrics.jsonl")] == losses("local")
    scores = rows("summaries/eval_test_validation/metrics.jsonl")
    assert [row["step"] for row in scores] == [4, 6]
    assert scores[-1] == metrics("local", "eval_test_validation")[-1]
    assert len(rows("decoder_out/prompts/decoder_out_6_shard_0.jsonl")) == 2
    assert rows("checkpoints/damaged/checkpoint_00000006/assets.json") == [{}]


def test_of_two_trainers_that_start_together_in_a_bucket_one_runs(bucket):
    flags = "--model=Tiny", "--job_log_dir=gs://bucket/job[v2]", "--fdl.save_interval_steps=100000"
    both = [
        start(*flags, "--fdl.num_train_steps=100000", "--fdl.summary_interval_steps=500")
        for _ in range(2)
    ]
    until(lambda: any(process.poll() is not None for process in both))
    refused, running = sorted(both, key=lambda process: process.poll() is None)
    assert "Another trainer" in finish(refused, status=2)
    next(line for line in running.stdout if line.startswith("train step"))
    running.terminate()
    finish(running, status=75)
    assert "loss" in run(*flags, "--mode=eval", "--restore_checkpoint_step=latest")
