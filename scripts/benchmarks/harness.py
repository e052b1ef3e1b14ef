"""Runs meshloop and its peers as separate processes, in turns, and compares their medians."""

import dataclasses
import json
import os
import pathlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"


@dataclasses.dataclass
class Run:
    seconds: float
    peak_bytes: int
    output: str
    speed: float = 0.0


@dataclasses.dataclass
class Bench:
    peer_python: str
    peer_dtypes: Sequence[str]
    data_dir: pathlib.Path
    rounds: int
    scratch: pathlib.Path

    def meshloop(self, *flags: str, **knobs: Any) -> tuple[Run, pathlib.Path]:
        """Runs the command line in a new job folder, which it also returns."""
        job = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
        settings = [f"--fdl.{name}={value}" for name, value in knobs.items()]
        folders = [f"--job_log_dir={job}", f"--runtime.cache_dir={self.scratch / 'cache'}"]
        return execute(sys.executable, ROOT / "main.py", *folders, *settings, *flags), job

    def peer(self, script: str, *arguments: str, **options: Any) -> Run:
        flags = [f"--{name}={value}" for name, value in options.items()]
        run = execute(
            self.peer_python, ROOT / "scripts/benchmarks/peers" / script, *arguments, *flags
        )
        run.speed = json.loads(run.output.splitlines()[-1])["tokens_per_second"]
        return run

    def compare(
        self, title: str, ours: Callable[[], Run], peers: Mapping[str, Callable[[], Run]]
    ) -> None:
        """A first round warms meshloop's caches and finds the peer's best setting."""
        print(f"\n{title}", flush=True)
        ours()
        trials = {name: peer() for name, peer in peers.items()}
        best = max(trials, key=lambda name: trials[name].speed)
        for name, run in trials.items():
            print(f"  tried {name}: {run.speed:,.0f} tokens/s", flush=True)
        pairs = [(ours(), peers[best]()) for _ in range(self.rounds)]
        for name, runs in zip(("meshloop", best), zip(*pairs, strict=True), strict=True):
            speed, seconds, peak = (
                statistics.median(getattr(run, field) for run in runs)
                for field in ("speed", "seconds", "peak_bytes")
            )
            print(
                f"  {name}: {speed:,.0f} tokens/s, process {seconds:.1f} s, "
                f"peak {peak / 1e6:,.0f} MB"
            )
        ratios = sorted(mine.speed / theirs.speed for mine, theirs in pairs)
        print(
            f"  ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            flush=True,
        )


def execute(*command: Any) -> Run:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read()}")
        return Run(seconds, usage.ru_maxrss * 1024, out.read())


def metrics(job: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return read_lines(job / "summaries" / name / "metrics.jsonl")


def read_lines(path: pathlib.Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path: pathlib.Path, rows: Sequence[dict[str, Any]]) -> pathlib.Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def training_speed(run: Run, job: pathlib.Path, warmup: int) -> Run:
    rows = [row for row in metrics(job, "train") if row["step"] > warmup]
    run.speed = statistics.harmonic_mean([row["tokens_per_second"] for row in rows])
    return run


def uneven_requests(bench: Bench, count: int, seed: int) -> list[dict[str, Any]]:
    """Prompts of 6 to 150 words and outputs of 8 to 192 tokens, both log-uniform."""
    chance, words = random.Random(seed), (bench.data_dir / "wikitext2_test.txt").read_text().split()
    return [
        {
            "prompt": " ".join(words[start : start + round(6 * 25 ** chance.random())]),
            "max_new_tokens": round(8 * 24 ** chance.random()),
        }
        for start in chance.sample(range(len(words) - 150), count)
    ]
