"""DPO and GRPO on GSM8K, beside TRL. Speeds are pairs or answers an hour."""

import functools
import json
import pathlib
import shutil
import sys
from typing import Any

from harness import ROOT, SMOLLM, Bench, Run, Settings, execute, metrics, read_lines, write_lines

MODEL, BATCH, PROMPTS, STEPS, ROLLOUTS = f"{SMOLLM}-Instruct", 8, 4, 4, 2
_ORDER = """
import sys
sys.path.insert(0, sys.argv[2])
from meshloop import Experiment
from meshloop.trainer.data.order import shuffled
order = shuffled([(range(int(sys.argv[1])), 1)], Experiment.seed)
print([order[place][0] for place in range(int(sys.argv[1]))])
"""


def dpo(bench: Bench, rank: int) -> None:
    """Another row's solution is the rejected one."""
    rows = read_lines(bench.data_dir / "gsm8k_train.jsonl")[: BATCH * STEPS]
    pairs = [
        {"prompt": _said("user", row["question"]), "chosen": _said("assistant", row["answer"])}
        | {"rejected": _said("assistant", other["answer"])}
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
    ]
    path = write_lines(bench.scratch / "pairs.jsonl", pairs)

    def ours() -> Run:
        run, job = _train(bench, path, rank, STEPS, "--model=hf.DPO")
        seconds = _seconds_for_a_step(job)
        if not rank:  # The reference's scores came before the first step.
            seconds += float(run.errors.partition("Scored the reference in ")[2].split()[0]) / STEPS
        run.speed = 3600 * BATCH / seconds
        return run

    order = json.loads(execute(sys.executable, "-c", _ORDER, len(pairs), ROOT).output)
    same_steps = write_lines(bench.scratch / "in_order.jsonl", [pairs[n] for n in order])
    peer = _trl(bench, "dpo", (4, 8), file=same_steps, rank=rank)
    bench.compare(f"DPO, lora_rank={rank}", {"meshloop": ours}, peer, unit="pairs/h")


def grpo(bench: Bench, rank: int) -> None:
    """Every step has the same prompts."""
    rows = read_lines(bench.data_dir / "gsm8k_train.jsonl")[:PROMPTS]
    path = write_lines(
        bench.scratch / "prompts.jsonl", [{"prompt": _said("user", x["question"])} for x in rows]
    )
    sizes = {"batch_size": PROMPTS, "group_size": 8, "max_new_tokens": 256}
    module = pathlib.Path(__file__).with_name("rewarded.py")

    def ours() -> Run:
        run, job = _train(
            bench, path, rank, ROLLOUTS, f"--module={module}", "--model=Rewarded", **sizes
        )
        run.speed = 3600 * PROMPTS * sizes["group_size"] / _seconds_for_a_step(job)
        return run

    peer = _trl(bench, "grpo", (16,), file=path, rank=rank, steps=ROLLOUTS, **sizes)
    bench.compare(f"GRPO, lora_rank={rank}", {"meshloop": ours}, peer, warm=False, unit="answers/h")


def _said(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _train(
    bench: Bench, path: pathlib.Path, rank: int, steps: int, *flags: str, **knobs: Any
) -> Any:
    """The rate is too low to change what is sampled, in either program."""
    knobs |= {"num_train_steps": steps, "summary_interval_steps": 1, "learning_rate": 1e-7}
    run, job = bench.meshloop(*flags, pretrained=MODEL, train_files=path, lora_rank=rank, **knobs)
    shutil.rmtree(job / "checkpoints")
    return run, job


def _seconds_for_a_step(job: pathlib.Path) -> float:
    times = [row["elapsed_seconds"] for row in metrics(job, "train")]
    return (times[-1] - times[0]) / (len(times) - 1)


def _trl(bench: Bench, work: str, microbatches: tuple[int, ...], **options: Any) -> Settings:
    def run(dtype: str, count: int) -> Run:
        fixed = {"model": MODEL, "steps": STEPS, "batch_size": BATCH, "microbatches": count}
        result = bench.peer("torch", "trl_peer.py", work, dtype=dtype, **fixed | options)
        result.speed *= 3600
        return result

    return {
        f"TRL {dtype}, {count} microbatches": functools.partial(run, dtype, count)
        for dtype in bench.peer_dtypes
        for count in microbatches
    }
