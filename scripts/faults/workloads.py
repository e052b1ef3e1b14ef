"""The commands that suffer the faults, and their data."""

import dataclasses
import json
import pathlib
import random
from typing import Any

from sandbox import JOB

UNBROKEN = pathlib.Path("unbroken")
"""Holds the job folder of each workload's unbroken run."""
TEXTS = 40


@dataclasses.dataclass(frozen=True)
class Workload:
    """A command, and what it needs."""

    flags: tuple[str, ...]
    fragile: tuple[str, ...]
    """Patterns of the files to damage, besides checkpoints. A repeated one is drawn more often."""
    reads: str | None = None
    """The workload whose finished job it starts in. Without one, it trains."""
    needs: str | None = None
    """The workload whose results it names by path."""
    processes: int = 1

    @property
    def arguments(self) -> list[str]:
        runtime = ["--runtime.cache_dir=cache", "--runtime.cpu_kernels=false"]
        return [*self.flags, f"--job_log_dir={JOB}", *runtime]


def _knobs(**values: Any) -> tuple[str, ...]:
    return tuple(f"--fdl.{name}={value}" for name, value in values.items())


def _steps(count: int, interval: int) -> tuple[str, ...]:
    return _knobs(
        num_train_steps=count,
        save_interval_steps=interval,
        eval_interval_steps=2 * interval if count > 2 * interval else interval,
        summary_interval_steps=1,
        save_max_to_keep=3,
        save_keep_interval_duration=None,
        warmup_steps=1,
        seq_len=32,
        dtype="float32",
    )


_TINY = (
    "--model=lm.Quickstart",
    *_knobs(num_layers=1, model_dim=32, mlp_dim=32, batch_size=4, optimizer="adamw", dropout=0.1),
    *_knobs(train_files="texts.jsonl", eval_files="held_out.jsonl"),
)
_TRAIN = (*_TINY, *_steps(12, 3), "--eval_on_test")
_TUNE = (*_knobs(pretrained=UNBROKEN / "export/exported", batch_size=2), *_steps(8, 2))
_DPO = ("--model=hf.DPO", *_TUNE, *_knobs(train_files="pairs.jsonl"))
_GRPO = (
    f"--module={pathlib.Path(__file__).resolve().with_name('rewarded.py')}",
    "--model=Rewarded",
    *_TUNE,
    *_knobs(train_files="prompts.jsonl", group_size=2, max_new_tokens=4, kl_weight=0.1),
)
_DECODE = ("--mode=decode", *_knobs(decode_files="prompts.jsonl", max_new_tokens=6))
_LAST = "--restore_checkpoint_step=12"  # Otherwise, after damage, they would take an earlier step.
_INFER = ("--mode=infer", _LAST, *_knobs(eval_files="texts.jsonl"))
_SWEEP = (
    "--mode=sweep",
    *_TINY,
    *_steps(4, 2),
    "--sweep.learning_rate=[1e-2,2e-2,1e-4]",
    "--prune",
)
_STATUS = ("**/status/train*.json",)


def _stored(kind: str, outputs: str) -> tuple[str, ...]:
    receipts, rows = f"status/{kind}_*/*.json", f"summaries/{kind}_*/metrics.jsonl"
    return receipts, rows, f"{outputs}/*/[!.]*", *[f"{outputs}/*/.*.draft*"] * 2


WORKLOADS = {
    "train": Workload(_TRAIN, _STATUS),
    "dpo": Workload(_DPO, _STATUS, needs="export"),
    "grpo": Workload(_GRPO, _STATUS, needs="export"),
    "eval": Workload(
        ("--mode=eval", *_knobs(eval_files="texts.jsonl")), _stored("eval", "eval_out"), "train"
    ),
    "decode": Workload(_DECODE, _stored("decode", "decoder_out"), "train"),
    "infer": Workload(_INFER, _stored("infer", "output"), "train"),
    "export": Workload(("--mode=export", _LAST, f"--output_dir={JOB}/exported"), (), "train"),
    "sweep": Workload(_SWEEP, ("sweep.json", "sweep.json", *_STATUS)),
    "infer_parquet": Workload(
        (*_INFER, "--output_format=parquet"), _stored("infer", "output"), "train"
    ),
    "train_on_two": Workload(_TRAIN, _STATUS, processes=2),
}


def write_data() -> None:
    chance = random.Random(0)

    def text() -> str:
        return "".join(chance.choices("abcdef", k=chance.randint(4, 12)))

    tables = {
        "texts": [{"text": text()} for _ in range(TEXTS)],
        "held_out": [{"text": text()} for _ in range(8)],
        "prompts": [{"prompt": text()} for _ in range(6)],
        "pairs": [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(10)],
    }
    for name, rows in tables.items():
        pathlib.Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
