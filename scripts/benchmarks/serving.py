"""Loads a real server over loopback, with 64 clients."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from harness import ROOT, SMOLLM, Bench, uneven_requests, write_lines
from inference import decoded

CLIENTS = 64


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

    def call(self, row: dict[str, Any], fault: str = "") -> float | None:
        """The seconds to the first token of a streamed call, which must be answered in full."""
        body = {"prompt": row["prompt"], "max_tokens": row["max_new_tokens"], "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            start = time.perf_counter()
            connection.request(
                "POST", "/v1/completions", json.dumps(body)[: -1 if fault == "malformed" else None]
            )
            if fault == "hangs up at once":
                return None
            with connection.getresponse() as reply:
                assert reply.status == (400 if fault == "malformed" else 200)
                first = reply.readline()
                seconds = time.perf_counter() - start
                if fault:
                    return None
                *_, usage, done, _ = (first + reply.read()).split(b"\n\n")
            assert done == b"data: [DONE]"
            assert json.loads(usage[6:])["usage"]["completion_tokens"] == row["max_new_tokens"]
            return seconds

    def lines(self, body: dict[str, Any]) -> Iterator[bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}))
            with connection.getresponse() as reply:
                assert reply.status == 200
                yield from filter(bytes.strip, reply)

    def load(self, rows: list[dict[str, Any]], faults: list[str]) -> tuple[float, list[float]]:
        start = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
            waits = sorted(filter(None, pool.map(self.call, rows, faults)))
        return time.perf_counter() - start, waits

    def metric(self, name: str) -> float:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/metrics")
            return float(
                re.findall(rf"^{name} (.*)", connection.getresponse().read().decode(), re.M)[0]
            )


@contextlib.contextmanager
def serving(bench: Bench, *flags: str) -> Iterator[Server]:
    command = [sys.executable, ROOT / "main.py", "--mode=serve", "--port=0", *flags]
    command.append(f"--runtime.cache_dir={bench.scratch / 'cache'}")
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(
                found[1]
                for line in process.stderr or ()
                if (found := re.search(r":(\d+)/v1", line))
            )
            print(f"  the port opened after {time.perf_counter() - start:.0f} s", flush=True)
            yield Server(int(port))
        finally:
            process.terminate()


def serve(bench: Bench) -> None:
    print(f"\nServing {10 * bench.scale} uneven requests with SmolLM2-135M, streamed")
    with serving(bench, "--model=hf.Pretrained", f"--fdl.pretrained={SMOLLM}") as server:
        for number in range(bench.rounds + 1):
            rows = uneven_requests(
                bench, 10 * bench.scale, seed=number
            )  # New ones, so no prefix is cached.
            from_file = decoded(bench, write_lines(bench.scratch / "requests.jsonl", rows)).speed
            if not number:
                continue
            seconds, waits = server.load(rows, [""] * len(rows))
            speed = sum(row["max_new_tokens"] for row in rows) / seconds
            print(
                f"  {speed:.0f} tokens/s; from a file {from_file:.0f}; {speed / from_file:.2f}x. "
                f"First token: median {statistics.median(waits):.2f} s, most {waits[-1]:.2f} s"
            )
        alone = [
            server.call(row | {"max_new_tokens": 1}) or 0
            for row in uneven_requests(bench, 20, seed=-1)
        ]
        print(f"  first token for one client: median {statistics.median(alone):.2f} s", flush=True)


def pause(bench: Bench) -> None:
    print("\nA stream of distilgpt2, while another call brings 30 prompts of 900 tokens")
    chance, model = random.Random(0), "--fdl.pretrained=distilbert/distilgpt2"

    def measure(server: Server) -> tuple[float, float]:
        """The stream's longest pause, and the seconds until both calls have ended."""
        prompts = [chance.choices(range(100, 40_000), k=900) for _ in range(30)]
        stream = server.lines({"prompt": "A", "max_tokens": 200, "stream": True})
        next(stream)
        times = [time.perf_counter()]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            other = pool.submit(list, server.lines({"prompt": prompts, "max_tokens": 16}))
            times += (time.perf_counter() for _ in stream)
            other.result()
        return max(b - a for a, b in itertools.pairwise(times)), time.perf_counter() - times[0]

    with (
        serving(bench, "--model=hf.Pretrained", model) as default,
        serving(bench, "--model=hf.Pretrained", model, "--fdl.prefill_tokens=100000") as at_once,
    ):
        servers = {"by default": default, "all prefilled at once": at_once}
        rounds = [list(map(measure, servers.values())) for _ in range(bench.rounds + 1)][1:]
    for name, results in zip(servers, zip(*rounds, strict=True), strict=True):
        pauses, seconds = zip(*results, strict=True)
        speed = (30 * 916 + 200) / statistics.median(seconds)
        print(f"  {name}: longest pause {max(pauses):.2f} s, {speed:,.0f} tokens/s", flush=True)


def idle(bench: Bench) -> None:
    print("\nA server of SmolLM2-135M, for ten seconds after a call")
    with serving(bench, "--model=hf.Pretrained", f"--fdl.pretrained={SMOLLM}") as server:
        server.call({"prompt": "A", "max_new_tokens": 20})
        before = server.metric("process_cpu_seconds_total")
        time.sleep(10)
        print(f"  {(server.metric('process_cpu_seconds_total') - before) / 10:.1%} of a core")


def endurance(bench: Bench) -> None:
    print(f"\n2,000 calls to lm.Quickstart from {CLIENTS} clients, a fifth of them faulty")
    _, job = bench.meshloop("--model=lm.Quickstart", num_train_steps=0, seq_len=1280)
    rows = uneven_requests(bench, 2000, seed=0)
    faults = ["malformed", "malformed", "hangs up", "hangs up at once", *[""] * 16] * 100
    random.Random(0).shuffle(faults)
    with serving(bench, "--model=lm.Quickstart", f"--job_log_dir={job}") as server:
        for at in range(0, 2000, 500):
            seconds, waits = server.load(rows[at : at + 500], faults[at : at + 500])
            time.sleep(1)
            pages = server.metric("meshloop_pages_used")
            held = server.metric("process_resident_memory_bytes") / 1e6
            print(
                f"  {at + 500:,} calls: {len(waits)} more answered in {seconds:.0f} s, first token "
                f"after {statistics.median(waits):.2f} s; {pages:.0f} pages in use, {held:,.0f} MB",
                flush=True,
            )
