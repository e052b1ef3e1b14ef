"""How the harness talks to a peer's training script."""

import argparse
import json


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    sizes = ("num_layers", "num_heads", "model_dim", "seq_len", "batch_size", "vocab_size")
    for name in (*sizes, "warmup", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    return parser


def report(tokens_per_second: float) -> None:
    print(json.dumps({"tokens_per_second": tokens_per_second}))
