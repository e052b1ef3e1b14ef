"""Evaluation, prefill and decoding, beside Transformers and llama.cpp."""

import functools
import itertools
import json
import os
import pathlib
import random
from typing import Any

from harness import (
    GPT2,
    MINILM,
    SMOLLM,
    Bench,
    Run,
    Settings,
    execute,
    metrics,
    read_lines,
    uneven_requests,
    write_lines,
)


def transformers_settings(
    bench: Bench, work: str, choices: list[dict[str, Any]], **fixed: Any
) -> Settings:
    peer = functools.partial(bench.peer, "torch", "transformers_peer.py", work, **fixed)
    return {
        f"Transformers {dtype} {choice}": functools.partial(peer, dtype=dtype, **choice)
        for dtype, choice in itertools.product(bench.peer_dtypes, choices)
    }


def evaluate(bench: Bench, kind: str) -> None:
    import tokenizers

    if kind == "completions":
        passages = read_lines(bench.data_dir / "lambada_test.jsonl")[: 15 * bench.scale]
        texts = [row["text"] for row in passages]
        halves = [text.rpartition(" ") for text in texts]
        rows = [{"prompt": prompt, "completion": space + word} for prompt, space, word in halves]
        path, batch_sizes = write_lines(bench.scratch / "lambada.jsonl", rows), (4, 16)
    else:
        texts = [(bench.data_dir / "wikitext2_test.txt").read_text()[: 3500 * bench.scale]]
        path, batch_sizes = bench.scratch / "wikitext.txt", (1, 4)
        path.write_text(texts[0])
    encoded = tokenizers.Tokenizer.from_pretrained(GPT2).encode_batch(texts)
    tokens = sum(len(item.ids) - 1 for item in encoded)

    def ours() -> Run:
        run, job = bench.meshloop(
            "--mode=eval", "--model=hf.Pretrained", pretrained=GPT2, eval_files=path
        )
        run.speed = (
            tokens / json.loads((job / "status/eval_validation/0.json").read_text())["seconds"]
        )
        return run

    choices = [{"batch_size": size} for size in batch_sizes]
    bench.compare(
        f"Evaluating GPT-2 on {kind}, {tokens:,} tokens",
        {"meshloop": ours},
        transformers_settings(bench, "evaluate", choices, model=GPT2, file=path),
        flops_per_token=2 * 85e6 if kind == "completions" else 2 * 124e6 + 12 * 2 * 768 * 1024,
    )


def decoded(bench: Bench, path: pathlib.Path, model: Any = SMOLLM, **knobs: Any) -> Run:
    knobs |= {"pretrained": model, "decode_files": path, "ignore_eos": True}
    run, job = bench.meshloop("--mode=decode", "--model=hf.Pretrained", **knobs)
    run.speed = metrics(job, "decode_test_prompts")[0]["tokens_per_second"]
    return run


def decode(bench: Bench, model: str = SMOLLM) -> None:
    rows = uneven_requests(bench, 10 * bench.scale, seed=0)
    path = write_lines(bench.scratch / "requests.jsonl", rows)
    choices = [{"batch_size": size, "order": "output"} for size in (8, 16)]
    bench.compare(
        f"Decoding {len(rows)} uneven requests with {model}",
        {"meshloop": functools.partial(decoded, bench, path, model)},
        transformers_settings(bench, "decode", choices, model=model, file=path),
    )


def embed(bench: Bench) -> None:
    """Questions and passages. Our time includes writing the vectors, and the peer's tokenizing."""
    questions = read_lines(bench.data_dir / "gsm8k_train.jsonl")[: 100 * bench.scale]
    passages = read_lines(bench.data_dir / "lambada_test.jsonl")[: 100 * bench.scale]
    texts = [row["question"] for row in questions] + [row["text"] for row in passages]
    path = write_lines(bench.scratch / "texts.jsonl", [{"text": text} for text in texts])

    def ours() -> Run:
        flags = "--mode=infer", "--method=embed", "--model=hf.Pretrained"
        run, job = bench.meshloop(*flags, pretrained=MINILM, eval_files=path)
        run.speed = metrics(job, "infer_embed_test_validation")[0]["examples_per_second"]
        return run

    peer = functools.partial(bench.peer, "torch", "sentence_peer.py", model=MINILM, file=path)
    theirs = {
        f"sentence-transformers {dtype}, {size} at once": functools.partial(
            peer, dtype=dtype, batch_size=size
        )
        for dtype, size in itertools.product(bench.peer_dtypes, (8, 32))
    }
    title = f"Embedding {len(texts):,} texts with {MINILM}"
    bench.compare(title, {"meshloop": ours}, theirs, unit="texts/s")


def llama_cpp(bench: Bench, kind: str, streams: int, prompt: int, new: int) -> Run:
    import huggingface_hub

    home = bench.peers / "llama.cpp"
    weights = home / f"smollm2-{kind}.gguf"
    if not weights.exists():
        folder = huggingface_hub.snapshot_download(
            SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
        script = bench.peers / "torch/bin/python", home / "convert_hf_to_gguf.py"
        execute(*script, folder, f"--outtype={kind}", f"--outfile={weights}")
    sizes = {
        "-npp": prompt,
        "-ntg": new,
        "-npl": streams,
        "-c": streams * 256 * -(-(prompt + new) // 256),
    }
    sizes |= {"-m": weights, "-t": len(os.sched_getaffinity(0)), "--output-format": "jsonl"}
    run = execute(home / "build/bin/llama-batched-bench", *itertools.chain(*sizes.items()))
    [result] = (json.loads(line) for line in run.output.splitlines() if line.startswith("{"))
    run.speed = streams * new / result["t"]
    return run


def concurrent(bench: Bench, streams: int) -> None:
    """Generated tokens over the time of prefill and decoding together. One stream is in int8."""
    (prompt, new), chance = (128, 32) if streams > 1 else (16, 50 * bench.scale), random.Random(0)
    rows = [{"prompt": chance.choices(range(100, 40_000), k=prompt)} for _ in range(streams)]
    knobs = {"max_new_tokens": new, "weight_dtype": "auto" if streams > 1 else "int8"}
    path = write_lines(bench.scratch / "tokens.jsonl", rows)
    peer = functools.partial(llama_cpp, bench, streams=streams, prompt=prompt, new=new)
    kinds = ("f16", "bf16", "q8_0") if streams > 1 else ("q8_0",)
    bench.compare(
        f"SmolLM2-135M, {streams} at once, {prompt} prompt tokens and {new} new ones",
        {"meshloop": functools.partial(decoded, bench, path, **knobs)},
        {f"llama.cpp {kind}": functools.partial(peer, kind) for kind in kinds},
        flops_per_token=2 * (135e6 + 106e6 * prompt / new) if streams > 1 else 0,
    )
