"""The TRL peer for DPO and GRPO, without gradient checkpointing, which would slow it down.

Prints one JSON line with the pairs or answers per second of all steps but the first.
"""

import argparse
import json
import pathlib
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from common import report


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        self.times.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("work", choices=["dpo", "grpo"])
    for name in ("model", "file", "dtype"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("steps", "batch_size", "microbatches", "rank", "group_size", "max_new_tokens"):
        parser.add_argument(f"--{name}", type=int, default=0)
    args = parser.parse_args()
    rows = list(map(json.loads, pathlib.Path(args.file).read_bytes().splitlines()))
    answers, clock = args.batch_size * (args.group_size or 1), Clock()
    adapter = peft.LoraConfig(r=args.rank or 1, lora_alpha=args.rank, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": scratch,
            "max_steps": args.steps,
            "per_device_train_batch_size": answers // args.microbatches,
            "gradient_accumulation_steps": args.microbatches,
            "learning_rate": 1e-7,
            "gradient_checkpointing": False,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": args.dtype == "bfloat16",
            "model_init_kwargs": {"dtype": "float32"},
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        shared = {
            "train_dataset": datasets.Dataset.from_list(rows),
            "peft_config": adapter if args.rank else None,
            "callbacks": [clock],
        }
        if args.work == "dpo":
            config = trl.DPOConfig(**settings, train_sampling_strategy="sequential")
            trainer = trl.DPOTrainer(args.model, args=config, **shared)
        else:
            sizes = {
                "num_generations": args.group_size,
                "max_completion_length": args.max_new_tokens,
            }
            trainer = trl.GRPOTrainer(
                args.model,
                lambda completions, **_: [
                    sum(map(ord, x[0]["content"])) % 101 for x in completions
                ],
                trl.GRPOConfig(**settings, **sizes),
                **shared,
            )
        trainer.train()
    report(answers * (len(clock.times) - 1) / (clock.times[-1] - clock.times[0]))


if __name__ == "__main__":
    main()
