"""Breaks real training processes in seeded ways, and checks that no work is lost.

Each job suffers a few faults, with a relaunch after each, and then runs to its end. Every relaunch
must start from the newest intact checkpoint, and the job must end on the unbroken run's weights.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import json
import os
import pathlib
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

MAIN = pathlib.Path(__file__).resolve().parents[1] / "main.py"
STEPS, INTERVAL, FAULTS_IN_A_JOB, PATIENCE_SECONDS = 400, 10, 4, 120
KNOBS = {"num_layers": 1, "model_dim": 32, "mlp_dim": 256, "seq_len": 16, "batch_size": 4}
KNOBS |= {"num_train_steps": STEPS, "save_interval_steps": INTERVAL, "summary_interval_steps": 1}
OPTIONS = ["--fdl.dropout=0.1", "--fdl.optimizer=adamw", "--fdl.save_max_to_keep=3"]
DAMAGE = ("truncated file", "missing file", "flipped bit")
FAULTS = ("kill -9", "kill -9 in a save", "SIGTERM", "full disk", *DAMAGE)


class Failure(Exception):
    pass


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Failure(complaint)


class Job:
    def __init__(self, folder: pathlib.Path, processes: int, cache: str) -> None:
        self.folder, self._count, self._cache = folder, processes, cache
        self.damaged: list[int] = []
        self.processes: list[subprocess.Popen[str]] = []

    def steps(self, inside: str = "") -> list[int]:
        found = (self.folder / "checkpoints" / inside).glob("checkpoint_*")
        return sorted(int(path.name[11:19]) for path in found if path.suffix != ".unfinished")

    def newest_intact(self) -> int:
        pending = collections.Counter(self.damaged) - collections.Counter(self.steps("damaged"))
        return max(set(self.steps()) - set(pending), default=0)

    def launch(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = [f"--fdl.{name}={value}" for name, value in KNOBS.items()] + OPTIONS
        flags += [f"--job_log_dir={self.folder}", f"--runtime.cache_dir={self._cache}"]
        flags += ["--model=lm.Quickstart", f"--server_addr={address}", f"--num_hosts={self._count}"]
        self.start, self.launched_at = self.newest_intact(), time.monotonic()
        self.processes = [
            subprocess.Popen(
                [sys.executable, MAIN, *flags, f"--host_idx={index}"],
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index in range(self._count)
        ]

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if any(process.poll() is not None for process in self.processes):
                raise Failure(f"it ended by itself:\n{self.end()[1]}")
            expect(time.monotonic() - self.launched_at < PATIENCE_SECONDS, "it hangs")
            time.sleep(0.002)

    def end(self) -> tuple[set[int], str]:
        try:
            output = "".join(p.communicate(timeout=PATIENCE_SECONDS)[0] for p in self.processes)
        except subprocess.TimeoutExpired:
            raise Failure("it hangs") from None
        if "Job folder" in output and (resumed := re.search(r"Resuming at step (\d+)", output)):
            expect(int(resumed[1]) == self.start, f"it should resume at {self.start}:\n{output}")
        return {process.returncode for process in self.processes}, output

    def finish(self) -> tuple[Any, list[float]]:
        """The last step's arrays, and the loss of every step."""
        self.launch()
        statuses, output = self.end()
        expect(statuses == {0}, f"the last launch failed:\n{output}")
        expect(not self.start or "Resuming" in output, f"it started afresh:\n{output}")
        expect(self.steps("damaged") == sorted(self.damaged), "a damaged step was not set aside")
        rows = (self.folder / "summaries/train/metrics.jsonl").read_text().splitlines()
        state = self.folder / f"checkpoints/checkpoint_{STEPS:08d}/state"
        return read_arrays(state), [json.loads(row)["loss"] for row in rows]


def read_arrays(state: pathlib.Path) -> dict[str, bytes]:
    import tensorstore

    names = json.loads((state.parent / "manifest.json").read_text())["arrays"]
    store = {"driver": "ocdbt", "base": f"file://{state}"}
    specs = {name: {"driver": "zarr", "kvstore": store, "path": name} for name in names}
    return {n: tensorstore.open(s).result().read().result().tobytes() for n, s in specs.items()}


def inflict(job: Job, fault: str, chance: random.Random, on_tmpfs: bool) -> None:
    job.launch()
    victim, goal = chance.choice(job.processes), job.start + INTERVAL * chance.randint(2, 4)
    # A single process may also be killed while it starts. Its peers would wait for a late one.
    delay = chance.uniform(0, 8) if fault == "kill -9" and len(job.processes) == 1 else 1e9
    job.wait_until(
        lambda: job.newest_intact() >= goal or time.monotonic() > job.launched_at + delay
    )
    if fault == "kill -9 in a save":
        job.wait_until(lambda: list(job.folder.glob("checkpoints/*.unfinished/state*")))
    time.sleep(chance.uniform(0, 0.02))
    committed, filler = job.newest_intact(), job.folder.parent / "filler"
    if fault != "full disk":
        victim.send_signal(signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
    elif on_tmpfs:
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while any(process.poll() is None for process in job.processes):
                with contextlib.suppress(OSError):
                    file.write(bytes(2**20))
                expect(time.monotonic() - job.launched_at < PATIENCE_SECONDS, "it hangs")
    else:
        for process in job.processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    statuses, output = job.end()
    filler.unlink(missing_ok=True)
    allowed = {"SIGTERM": {75}, "full disk": {1}}.get(fault, {-9, 1})
    expect(statuses <= allowed, f"it exited with {statuses}:\n{output}")
    expect(job.newest_intact() >= committed, f"step {committed} was lost")
    if fault == "SIGTERM":
        expect(f"step {job.newest_intact()} saved" in output, f"it did not save:\n{output}")
    if fault in DAMAGE:
        damage(job, fault, chance)


def damage(job: Job, fault: str, chance: random.Random) -> None:
    step = job.newest_intact()
    found = sorted((job.folder / f"checkpoints/checkpoint_{step:08d}").rglob("*"))
    path = chance.choice([path for path in found if path.is_file() and path.stat().st_size > 2])
    content = bytearray(path.read_bytes())
    if fault == "missing file":
        path.unlink()
    elif fault == "truncated file":
        path.write_bytes(content[: chance.randrange(len(content) - 1)])
    else:
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
    job.damaged.append(step)


@contextlib.contextmanager
def disk(on_tmpfs: bool) -> Iterator[pathlib.Path]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if on_tmpfs:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "faults", folder], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        yield pathlib.Path(folder, "job")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--tmpfs",
        action="store_true",
        help="fill a real, small disk (needs root) instead of limiting the size of files",
    )
    args = parser.parse_args()
    faults = [FAULTS[number % len(FAULTS)] for number in range(args.faults)]
    random.Random(args.seed).shuffle(faults)

    def run(processes: int, own: list[str], seed: str = "") -> Any:
        with disk(args.tmpfs) as folder:
            job, chance = Job(folder, processes, cache), random.Random(seed)
            try:
                for fault in own:
                    inflict(job, fault, chance, args.tmpfs)
                return job.finish()
            finally:
                for process in job.processes:
                    process.kill()

    unbroken = functools.cache(lambda processes: run(processes, []))

    def trial(number: int) -> bool:
        own, processes = faults[number * FAULTS_IN_A_JOB :][:FAULTS_IN_A_JOB], 1 + (number % 4 == 1)
        try:
            result = run(processes, own, f"{args.seed} {number}")
            expect(result == unbroken(processes), "its weights or its losses differ")
            verdict = "ok"
        except Failure as failure:
            verdict = f"FAILED: {failure}"
        print(f"Job {number}, {processes} process(es), {', '.join(own)}: {verdict}", flush=True)
        return verdict == "ok"

    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ThreadPoolExecutor(args.workers) as pool,
    ):
        unbroken(1)
        passed = list(pool.map(trial, range(-(-len(faults) // FAULTS_IN_A_JOB))))
    print(f"{len(faults)} faults in {len(passed)} jobs: {passed.count(False)} jobs failed.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
