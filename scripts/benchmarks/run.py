"""Measures meshloop beside its peers. docs/performance.md has the method and the results."""

import argparse
import functools
import itertools
import json
import pathlib
import statistics
import sys
import tempfile
import time
from typing import Any

from checkpoints import checkpoints
from harness import (
    GPT2,
    ROOT,
    SMOLLM,
    Bench,
    Run,
    execute,
    metrics,
    read_lines,
    training_speed,
    uneven_requests,
    write_lines,
)
from scaling import context, experts, infer
from serving import endurance, serve

SIZES = ("num_layers", "num_heads", "model_dim", "seq_len", "batch_size", "vocab_size")
SHAPES = {"small": ((4, 4, 128, 64, 12, 65), 20, 200), "medium": ((6, 6, 384, 256, 8, 8192), 2, 6)}


def train(bench: Bench, size: str) -> None:
    numbers, warmup, steps = SHAPES[size]
    shape = dict(zip(SIZES, numbers, strict=True))

    def ours() -> Run:
        length = {"num_train_steps": warmup + steps, "summary_interval_steps": warmup}
        return training_speed(*bench.meshloop("--model=lm.Synthetic", **shape, **length), warmup)

    peer = functools.partial(bench.peer, "torch_train.py", **shape, warmup=warmup, steps=steps)
    peers = {
        f"PyTorch {dtype} {mode}": functools.partial(peer, *flags, dtype=dtype)
        for dtype in bench.peer_dtypes
        for mode, flags in (("eager", ()), ("compiled", ("--compile",)))
    }
    bench.compare(f"Training, {size}: {shape}", ours, peers)


def startup(bench: Bench) -> None:
    def first_step(*flags: str) -> float:
        _, job = bench.meshloop("--model=lm.Synthetic", *flags, num_train_steps=1)
        return metrics(job, "train")[0]["elapsed_seconds"]

    first_step()
    measures = {
        "first step, cold": lambda: first_step(
            f"--runtime.cache_dir={tempfile.mkdtemp(dir=bench.scratch)}"
        ),
        "first step, warm": first_step,
        "--mode=list": lambda: execute(sys.executable, ROOT / "main.py", "--mode=list").seconds,
        "--help": lambda: execute(sys.executable, ROOT / "main.py", "--help").seconds,
    }
    print("\nStart-up")
    for name, measure in measures.items():
        print(
            f"  {name}: {statistics.median(measure() for _ in range(bench.rounds)):.1f} s",
            flush=True,
        )


def transformers_settings(
    bench: Bench, work: str, choices: list[dict[str, Any]], **fixed: Any
) -> Any:
    return {
        f"Transformers {dtype} {choice}": functools.partial(
            bench.peer, "transformers_peer.py", work, dtype=dtype, **choice, **fixed
        )
        for dtype, choice in itertools.product(bench.peer_dtypes, choices)
    }


def evaluate(bench: Bench, kind: str) -> None:
    import tokenizers

    if kind == "completions":
        texts = [row["text"] for row in read_lines(bench.data_dir / "lambada_test.jsonl")[:150]]
        rows = [
            {"prompt": text[: text.rindex(" ")], "completion": text[text.rindex(" ") :]}
            for text in texts
        ]
        path, batch_sizes = write_lines(bench.scratch / "lambada.jsonl", rows), (4, 16)
    else:
        texts = [(bench.data_dir / "wikitext2_test.txt").read_text()[:35_000]]
        path, batch_sizes = bench.scratch / "wikitext.txt", (1, 4)
        path.write_text(texts[0])
    tokens = sum(
        len(item.ids) - 1 for item in tokenizers.Tokenizer.from_pretrained(GPT2).encode_batch(texts)
    )

    def ours() -> Run:
        run, job = bench.meshloop(
            "--mode=eval", "--model=hf.Pretrained", pretrained=GPT2, eval_files=path
        )
        run.speed = (
            tokens / json.loads((job / "status/eval_validation/0.json").read_text())["seconds"]
        )
        return run

    choices = [{"batch_size": size} for size in batch_sizes]
    peers = transformers_settings(bench, "evaluate", choices, model=GPT2, file=path)
    bench.compare(f"Evaluating GPT-2 on {kind}, {tokens:,} tokens", ours, peers)


def lora(bench: Bench) -> None:
    rows = read_lines(bench.data_dir / "gsm8k_train.jsonl")
    path = write_lines(
        bench.scratch / "gsm8k.jsonl",
        [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows],
    )

    def ours() -> Run:
        knobs = {
            "lora_rank": 8,
            "seq_len": 512,
            "batch_size": 2,
            "num_train_steps": 5,
            "summary_interval_steps": 1,
        }
        return training_speed(
            *bench.meshloop("--model=hf.Finetune", pretrained=SMOLLM, train_files=path, **knobs), 1
        )

    choices = [{"batch_size": 3, "steps": 8}, {"batch_size": 6, "steps": 4}]
    bench.compare(
        "LoRA on SmolLM2-135M",
        ours,
        transformers_settings(bench, "lora", choices, model=SMOLLM, file=path, seq_len=512),
    )


def decode(bench: Bench) -> None:
    path = write_lines(bench.scratch / "requests.jsonl", uneven_requests(bench, 100, seed=0))

    def ours() -> Run:
        run, job = bench.meshloop(
            "--mode=decode",
            "--model=hf.Pretrained",
            pretrained=SMOLLM,
            decode_files=path,
            ignore_eos=True,
        )
        run.speed = metrics(job, "decode_test_prompts")[0]["tokens_per_second"]
        return run

    choices = [
        {"batch_size": 16, "order": "prompt"},
        {"batch_size": 8, "order": "output"},
        {"batch_size": 16, "order": "output"},
    ]
    bench.compare(
        "Decoding 100 uneven requests with SmolLM2-135M",
        ours,
        transformers_settings(bench, "decode", choices, model=SMOLLM, file=path),
    )


def data(bench: Bench) -> None:
    import tokenizers

    sys.path.insert(0, str(ROOT))
    import fiddle as fdl
    from meshloop.configs import lm
    from meshloop.trainer.backends.startup import tune_allocator
    from meshloop.trainer.core.runtime import make_runtime

    tune_allocator()  # As the command line does.

    text = (bench.data_dir / "wikitext2_test.txt").read_text()
    lines = text.splitlines(keepends=True) * 12
    paths = {
        ".txt": bench.scratch / "corpus.txt",
        ".jsonl": write_lines(bench.scratch / "corpus.jsonl", [{"text": line} for line in lines]),
    }
    paths[".txt"].write_text("".join(lines))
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


PARTS: dict[str, Any] = {
    "startup": startup,
    "small": functools.partial(train, size="small"),
    "medium": functools.partial(train, size="medium"),
    "completions": functools.partial(evaluate, kind="completions"),
    "documents": functools.partial(evaluate, kind="documents"),
    "lora": lora,
    "decode": decode,
    "data": data,
    "memory": memory,
    "checkpoints": checkpoints,
    "context": context,
    "experts": experts,
    "infer": infer,
    "serve": serve,
    "endurance": endurance,
}
NEED_DATA = PARTS.keys() - {"startup", "small", "medium", "checkpoints", "context", "experts"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--peer_python", default=sys.executable, help="has scripts/peers.txt installed"
    )
    parser.add_argument("--peer_dtypes", default="float32,bfloat16")
    parser.add_argument("--data_dir", type=pathlib.Path, help="see docs/performance.md")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    parts = set(args.parts or PARTS)
    if parts - PARTS.keys():
        parser.error(f"unknown parts: {sorted(parts - PARTS.keys())}")
    if not args.data_dir and (needy := parts & NEED_DATA):
        parser.error(f"these need --data_dir: {sorted(needy)}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            args.peer_python,
            args.peer_dtypes.split(","),
            args.data_dir,
            args.rounds,
            pathlib.Path(scratch),
        )
        for name in args.parts or PARTS:
            PARTS[name](bench)


if __name__ == "__main__":
    main()
