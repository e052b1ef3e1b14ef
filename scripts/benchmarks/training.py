"""Start-up, training and fine-tuning, beside PyTorch, MaxText, Paxml and PEFT."""

import concurrent.futures
import functools
import statistics
import sys
import tempfile
from typing import Any

from harness import (
    ROOT,
    SMOLLM,
    Bench,
    Run,
    Settings,
    execute,
    metrics,
    read_lines,
    training_speed,
    write_lines,
)
from inference import decoded, transformers_settings

SIZES = ("num_layers", "num_heads", "model_dim", "seq_len", "batch_size", "vocab_size")
# The sizes, the steps of warm-up and the timed steps.
SHAPES = {
    "small": ((4, 4, 128, 64, 12, 65), 20, 140),
    "medium": ((6, 6, 384, 256, 8, 8192), 2, 4),
    "gpt2": ((12, 12, 768, 1024, 1, 50_257), 1, 2),
}


def startup(bench: Bench) -> None:
    def first_step(*flags: str) -> float:
        _, job = bench.meshloop("--model=lm.Synthetic", *flags, num_train_steps=1)
        return metrics(job, "train")[0]["elapsed_seconds"]

    measures = {
        "first step, cold": lambda: first_step(
            f"--runtime.cache_dir={tempfile.mkdtemp(dir=bench.scratch)}"
        ),
        "first step, warm": first_step,
        "--mode=list": lambda: execute(sys.executable, ROOT / "main.py", "--mode=list").seconds,
        "--help": lambda: execute(sys.executable, ROOT / "main.py", "--help").seconds,
    }
    print("\nStart-up")
    first_step()
    for name, measure in measures.items():
        seconds = statistics.median(measure() for _ in range(bench.rounds))
        print(f"  {name}: {seconds:.1f} s", flush=True)


def synthetic(bench: Bench, warmup: int, steps: int, **knobs: Any) -> Run:
    length = {"num_train_steps": warmup + steps, "summary_interval_steps": warmup}
    return training_speed(*bench.meshloop("--model=lm.Synthetic", **knobs, **length), warmup)


def torch_settings(
    bench: Bench, modes: tuple[str, ...] = ("eager", "compiled"), **options: Any
) -> Settings:
    peer = functools.partial(bench.peer, "torch", "torch_train.py", **options)
    return {
        f"PyTorch {dtype} {mode}": functools.partial(peer, dtype=dtype, mode=mode)
        for dtype in bench.peer_dtypes
        for mode in modes
    }


def flops_per_token(shape: dict[str, int]) -> float:
    layers, width = shape["num_layers"], shape["model_dim"]
    return 6 * width * (12 * layers * width + shape["vocab_size"] + 2 * layers * shape["seq_len"])


def train(bench: Bench, size: str) -> None:
    numbers, warmup, steps = SHAPES[size]
    shape = dict(zip(SIZES, numbers, strict=True))
    options = shape | {"warmup": warmup, "steps": steps}
    ours = {"SPMD": functools.partial(synthetic, bench, **options)}
    peers = [torch_settings(bench, **options)]
    if size != "gpt2":
        ours["pmap"] = functools.partial(synthetic, bench, **options, mesh=None)
        for name in ("MaxText", "Paxml"):
            peer = functools.partial(
                bench.peer, name.lower(), f"{name.lower()}_train.py", **options
            )
            peers.append(
                {f"{name} {d}": functools.partial(peer, dtype=d) for d in bench.peer_dtypes}
            )
    bench.compare(
        f"Training, {size}: {shape}",
        ours,
        *peers,
        flops_per_token=flops_per_token(shape),
        warm=size == "small",
    )


def speedrun(bench: Bench) -> None:
    train_file, eval_file = (
        bench.data_dir / f"shakespeare_{name}.txt" for name in ("train", "val")
    )
    print("\nThe whole process, to the loss on all of Shakespeare's validation file")
    shape = dict(zip(SIZES, SHAPES["small"][0], strict=True))
    files = {"train_file": train_file, "eval_file": eval_file}
    options = {"warmup": 100, "steps": 1900, "dtype": "float32", "mode": "eager"}
    peer = bench.peer("torch", "torch_train.py", **shape, **files, **options)
    print(f"  nanoGPT's recipe: {peer.seconds:.1f} s, {peer.output.splitlines()[-2]}")
    for seed in range(bench.rounds + 2):
        knobs = {"train_files": train_file, "eval_files": eval_file, "seed": seed}
        run, job = bench.meshloop("--model=lm.CharSpeedrun", "--eval_on_test", **knobs)
        loss = metrics(job, "eval_test_validation")[-1]["loss"]
        print(
            f"  seed {seed}, {'warm' if seed else 'cold'}: "
            f"{run.seconds:.1f} s, loss {loss:.4f}; "
            f"{peer.seconds / run.seconds:.1f}x",
            flush=True,
        )


def lora(bench: Bench) -> None:
    rows = read_lines(bench.data_dir / "gsm8k_train.jsonl")
    pairs = [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows]
    path, steps = write_lines(bench.scratch / "gsm8k.jsonl", pairs), bench.scale

    def ours() -> Run:
        knobs = {"lora_rank": 8, "seq_len": 512, "batch_size": 1, "summary_interval_steps": 1}
        knobs |= {"pretrained": SMOLLM, "train_files": path, "num_train_steps": steps + 1}
        return training_speed(*bench.meshloop("--model=hf.Finetune", **knobs), 1)

    fixed = {"model": SMOLLM, "file": path, "seq_len": 512}
    choices = [{"batch_size": 3, "steps": steps}, {"batch_size": 6, "steps": -(-steps // 2)}]
    peer = transformers_settings(bench, "lora", choices, **fixed)
    bench.compare(
        f"LoRA on SmolLM2-135M, {steps} steps",
        {"meshloop": ours},
        peer,
        flops_per_token=4 * 135e6,
    )


def sharing(bench: Bench) -> None:
    print("\nTwo jobs on the same cores: the share of its own speed that each keeps")
    path = write_lines(bench.scratch / "prompt.jsonl", [{"prompt": "A", "max_new_tokens": 1000}])
    sizes = dict(zip(SIZES, SHAPES["small"][0], strict=True))
    jobs: dict[str, Any] = {
        "one int8 stream": lambda: decoded(bench, path, weight_dtype="int8").speed,
        "training SMALL": lambda: synthetic(bench, warmup=20, steps=300, **sizes).speed,
    }
    for name, job in jobs.items():
        _, alone = job(), job()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            both = [pool.submit(job) for _ in range(2)]
        print(f"  {name}:", " and ".join(f"{x.result() / alone:.0%}" for x in both), flush=True)
