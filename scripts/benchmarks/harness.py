"""Runs meshloop and its peers as separate processes, in turns, and compares their medians."""

import dataclasses
import functools
import json
import os
import pathlib
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
PEER_SCRIPTS = ROOT / "scripts/benchmarks/peers"
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
T5, MINILM = "google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass
class Run:
    seconds: float
    peak_bytes: int
    output: str
    errors: str
    speed: float = 0.0


Settings = Mapping[str, Callable[[], Run]]
"""Ways of running one peer, by name."""


@dataclasses.dataclass
class Bench:
    peers: pathlib.Path
    peer_dtypes: Sequence[str]
    data_dir: pathlib.Path
    rounds: int
    scratch: pathlib.Path
    scale: int = 1

    def meshloop(self, *flags: str, **knobs: Any) -> tuple[Run, pathlib.Path]:
        """Runs the command line in a new job folder, which it also returns."""
        job = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
        settings = [f"--fdl.{name}={value}" for name, value in knobs.items()]
        folders = [f"--job_log_dir={job}", f"--runtime.cache_dir={self.scratch / 'cache'}"]
        return execute(sys.executable, ROOT / "main.py", *folders, *settings, *flags), job

    def peer(self, home: str, script: str, *arguments: str, **options: Any) -> Run:
        """The script's last line is JSON with its `tokens_per_second`."""
        flags = [f"--{name}={value}" for name, value in options.items()]
        run = execute(self.peers / home / "bin/python", PEER_SCRIPTS / script, *arguments, *flags)
        run.speed = json.loads(run.output.splitlines()[-1])["tokens_per_second"]
        return run

    def compare(
        self,
        title: str,
        mine: Settings,
        *peers: Settings,
        flops_per_token: float = 0,
        warm: bool = True,
        unit: str = "tokens/s",
    ) -> None:
        """A first round finds each peer's best setting and, if asked, warms the compile cache."""
        print(f"\n{title}", flush=True)
        for run in mine.values() if warm else ():
            run()
        best, results = {}, {name: list[Run]() for name in mine}
        for settings in peers:
            trials = {name: run() for name, run in settings.items()}
            name = max(trials, key=lambda name, trials=trials: trials[name].speed)
            best[name], results[name] = settings[name], [trials[name]]
            if len(trials) > 1:
                print("  tried:", "; ".join(f"{n}: {run.speed:,.0f}" for n, run in trials.items()))
        for number in range(self.rounds):
            for name, run in ((best if number else {}) | mine).items():
                results[name].append(run())
        medians = {
            name: [
                statistics.median(getattr(r, f) for r in runs)
                for f in ("speed", "seconds", "peak_bytes")
            ]
            for name, runs in results.items()
        }
        for name, (speed, seconds, peak) in medians.items():
            line = f"  {name}: {speed:,.1f} {unit}, process {seconds:.1f} s, {peak / 1e6:,.0f} MB"
            line += (
                f", {speed * flops_per_token / peak_flops():.0%} of the limit"
                if flops_per_token
                else ""
            )
            ratios = [
                f"{speed / medians[p][0]:.2f}x (process {medians[p][1] / seconds:.2f}x)"
                for p in best
            ]
            print(line + (f"; {', '.join(ratios)}" if name in mine and best else ""), flush=True)


@functools.cache
def peak_flops() -> float:
    """This machine's limit: the fastest of some large products, in float32 or bfloat16."""
    flops = float(execute(sys.executable, PEER_SCRIPTS / "products.py").output)
    print(f"  the limit: {flops / 1e9:,.0f} GFLOP/s")
    return flops


def execute(*command: Any) -> Run:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read()[-3000:]}")
        return Run(seconds, usage.ru_maxrss * 1024, out.read(), err.read())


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
    if "mfu" in rows[-1]:
        print(f"  MFU {statistics.median(row['mfu'] for row in rows):.1%}")
    shutil.rmtree(job / "checkpoints")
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
