"""The Transformers peer for evaluation, LoRA training and decoding.

It is given every advantage that a careful user would: fused attention, and batches of like length.
Prints one JSON line with the tokens per second of the work alone, without loading.
"""

import argparse
import json
import pathlib
import random
import time
from typing import Any

import torch
import transformers

Example = tuple[list[int], int]
"""Tokens, and how many of them are prompt."""


def read_examples(path: str, tokenizer: Any, seq_len: int) -> list[Example]:
    text = pathlib.Path(path).read_text()
    if path.endswith(".txt"):
        ids = tokenizer(text).input_ids
        return [(ids[at : at + seq_len], 1) for at in range(0, len(ids) - 1, seq_len)]
    rows = [json.loads(line) for line in text.split("\n") if line]
    whole = tokenizer([row["prompt"] + row["completion"] for row in rows]).input_ids
    prompts = tokenizer([row["prompt"] for row in rows]).input_ids
    examples = [(ids[:seq_len], len(prompt)) for ids, prompt in zip(whole, prompts, strict=True)]
    return sorted(examples, key=lambda example: len(example[0]))


def batched(items: list[Any], size: int) -> list[list[Any]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def loss_of(model: Any, batch: list[Example]) -> torch.Tensor:
    """Padding on the right needs no mask, which lets attention take its causal fast path."""
    inputs = torch.zeros(len(batch), max(len(ids) for ids, _ in batch), dtype=torch.long)
    labels = torch.full_like(inputs, -100)
    for row, (ids, prompt) in enumerate(batch):
        inputs[row, : len(ids)] = torch.tensor(ids)
        labels[row, prompt : len(ids)] = inputs[row, prompt : len(ids)]
    return model(inputs, labels=labels, use_cache=False).loss


@torch.inference_mode()
def evaluate(model: Any, tokenizer: Any, args: argparse.Namespace) -> float:
    start = time.perf_counter()
    examples = read_examples(args.file, tokenizer, args.seq_len)
    for batch in batched(examples, args.batch_size):
        loss_of(model, batch)
    return sum(len(ids) - 1 for ids, _ in examples) / (time.perf_counter() - start)


def lora(model: Any, tokenizer: Any, args: argparse.Namespace) -> float:
    import peft

    config = peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-4, fused=True)
    batches = batched(read_examples(args.file, tokenizer, args.seq_len), args.batch_size)
    batches = random.Random(0).sample(batches, args.steps + 1)
    for number, batch in enumerate(batches):
        if number == 1:
            start = time.perf_counter()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return sum(len(ids) for batch in batches[1:] for ids, _ in batch) / (
        time.perf_counter() - start
    )


@torch.inference_mode()
def decode(model: Any, tokenizer: Any, args: argparse.Namespace) -> float:
    rows = [json.loads(line) for line in pathlib.Path(args.file).read_text().split("\n") if line]
    rows.sort(
        key=lambda row: len(row["prompt"]) if args.order == "prompt" else row["max_new_tokens"]
    )
    if not model.config.is_encoder_decoder:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    model.generation_config.eos_token_id = None
    start = time.perf_counter()
    for batch in batched(rows, args.batch_size):
        inputs = tokenizer([row["prompt"] for row in batch], padding=True, return_tensors="pt")
        count = max(row["max_new_tokens"] for row in batch)
        model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return sum(row["max_new_tokens"] for row in rows) / (time.perf_counter() - start)


def main() -> None:
    works = {"evaluate": evaluate, "lora": lora, "decode": decode}
    parser = argparse.ArgumentParser()
    parser.add_argument("work", choices=works)
    parser.add_argument("--model", required=True)
    parser.add_argument("--file", required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--order", choices=["prompt", "output"], default="prompt")
    for name, default in {"seq_len": 1024, "rank": 8, "steps": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    has_encoder = transformers.AutoConfig.from_pretrained(args.model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(args.model, dtype=args.dtype)
    if torch.cuda.is_available():
        model.cuda()
        torch.set_default_device("cuda")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    print(json.dumps({"tokens_per_second": works[args.work](model, tokenizer, args)}))


if __name__ == "__main__":
    main()
