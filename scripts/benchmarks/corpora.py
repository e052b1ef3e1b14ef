"""Preparing data: speed beside the bare tokenizer, and memory."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from compression import zstd

from harness import GPT2, ROOT, SMOLLM, Bench, execute, metrics, write_lines


def prepare(bench: Bench) -> None:
    import pyarrow.feather
    import tokenizers

    sys.path.insert(0, str(ROOT))
    import fiddle as fdl
    from meshloop.configs import lm
    from meshloop.trainer.backends.startup import tune_allocator
    from meshloop.trainer.config.runtime import make_runtime

    tune_allocator()  # As the command line does.

    text = (bench.data_dir / "wikitext2_test.txt").read_text()
    lines = text.splitlines(keepends=True) * bench.scale
    rows, suffixes = (
        [{"text": line} for line in lines],
        (".txt", ".jsonl", ".json", ".jsonl.zst", ".arrow"),
    )
    paths = {suffix: bench.scratch / f"corpus{suffix}" for suffix in suffixes}
    paths[".txt"].write_text("".join(lines))
    paths[".json"].write_text(json.dumps(rows, indent=2))
    paths[".jsonl.zst"].write_bytes(zstd.compress(write_lines(paths[".jsonl"], rows).read_bytes()))
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), paths[".arrow"], chunksize=1000)
    bare, megabytes = tokenizers.Tokenizer.from_pretrained(GPT2), paths[".txt"].stat().st_size / 1e6
    print(f"\nPreparing {megabytes:.0f} MB with GPT-2's tokenizer")
    for suffix, path in paths.items():
        seconds = []
        for _ in range(bench.rounds):
            dataset = fdl.build(lm.GPT2Small(train_files=path, batch_size=32).datasets()[0])
            start = time.perf_counter()
            dataset.prepare(make_runtime({"cache_dir": tempfile.mkdtemp(dir=bench.scratch)}))
            middle = time.perf_counter()
            for at in range(0, len(lines), 2000):
                bare.encode_batch_fast(lines[at : at + 2000])
            seconds.append((middle - start, time.perf_counter() - middle))
        ours, theirs = (
            megabytes / statistics.median(column) for column in zip(*seconds, strict=True)
        )
        start = time.perf_counter()
        tokens = sum(
            batch["inputs"].size for batch in itertools.islice(dataset.batches(0, range(32)), 1000)
        )
        rate = tokens / (time.perf_counter() - start) / 1e6
        print(
            f"  {suffix}: {ours:.1f} MB/s, bare tokenizer {theirs:.1f} MB/s, "
            f"ratio {ours / theirs:.2f}; then {rate:.0f}M tokens/s from the cache",
            flush=True,
        )


def memory(bench: Bench) -> None:
    text = (bench.data_dir / "wikitext2_test.txt").read_text()
    print("\nPeak memory to tokenize one text file, by bytes, and train 100 steps on it")
    for size in (10**8, 10**9):
        with (bench.scratch / "large.txt").open("w") as file:
            file.writelines(itertools.repeat(text, size // len(text) + 1))
        run, _ = bench.meshloop("--model=lm.Quickstart", train_files=file.name, num_train_steps=100)
        print(
            f"  {size / 1e6:,.0f} MB: {run.peak_bytes / 1e6:,.0f} MB, {run.seconds:.0f} s",
            flush=True,
        )


def reports(bench: Bench) -> None:
    print("\nstatus on a million rows of metrics, and preview of 1 GB")
    _, job = bench.meshloop("--model=lm.Quickstart", num_train_steps=1)
    row, path = metrics(job, "train")[0], job / "summaries/train/metrics.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(row | {"step": step}) + "\n" for step in range(10**6))
    run = execute(sys.executable, ROOT / "main.py", "--mode=status", f"--job_log_dir={job}")
    print(f"  status: {run.seconds:.2f} s")
    text = (bench.data_dir / "gsm8k_train.jsonl").read_text()
    text = text.replace('"question"', '"instruction"').replace('"answer"', '"output"')
    with (bench.scratch / "large.jsonl").open("w") as file:
        file.writelines(itertools.repeat(text, 10**9 // len(text) + 1))
    knobs = {"pretrained": SMOLLM, "train_files": file.name, "chat_template": "chatml"}
    run, _ = bench.meshloop("--mode=preview", "--model=hf.Finetune", **knobs, eval_fraction=0.1)
    print(f"  preview: {run.seconds:.2f} s", flush=True)
