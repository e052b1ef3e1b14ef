"""Runs that are counted in epochs, changes of mixture, and the final decay."""

import collections
import json

import numpy as np
import pytest
from support import Tiny, arrays, assert_same_state, finish, metrics, start_two, write_lines
from text_support import batches, dataset, segments

import meshloop
from meshloop import UserError

# Each row has another number of scored tokens, a power of two, so a sum tells which were seen.
ROWS = [{"prompt": "?", "completion": "a" * (2**n - 1)} for n in range(1, 6)]
KNOBS = {"train_files": "rows.jsonl", "eval_files": None, "packing": False, "seq_len": 40}
KNOBS |= {"batch_size": 3, "mesh": {"data": -1}}
TOKENS = 62


class Fails(meshloop.Hook):
    def before_step(self, step, state):
        if step == 4:
            raise ZeroDivisionError


class Failing(Tiny):
    def hooks(self):
        return [Fails()]


def test_each_row_is_trained_once_in_an_epoch_across_a_failure_and_an_extension():
    write_lines("rows.jsonl", ROWS)
    meshloop.train_and_evaluate(Tiny(num_epochs=4, **KNOBS), "whole")
    rows = metrics("whole")
    assert [row["step"] for row in rows] == list(range(1, 8))
    assert sum(row["weight"] for row in rows) == rows[-1]["tokens_seen"] == 4 * TOKENS
    assert [row["epoch"] for row in rows[-2:]] == [3.6, 4]
    assert rows[-1]["learning_rate"] < 0.2 * Tiny.learning_rate

    with pytest.raises(ZeroDivisionError):
        meshloop.train_and_evaluate(Failing(num_epochs=4, **KNOBS), "job")
    assert meshloop.status("job")["state"] == "failed"
    meshloop.train_and_evaluate(Tiny(num_epochs=4, **KNOBS), "job")
    assert_same_state(arrays("job", 7), arrays("whole", 7))
    last = meshloop.train_and_evaluate(Tiny(num_epochs=5, **KNOBS), "job")
    assert (last["step"], last["epoch"], last["tokens_seen"]) == (9, 5, 5 * TOKENS)
    assert meshloop.train_and_evaluate(Tiny(num_train_steps=10, **KNOBS), "job")["step"] == 10


@pytest.mark.extended
def test_two_processes_see_each_row_once():
    write_lines("rows.jsonl", ROWS)
    flags = [f"--fdl.{name}={value}" for name, value in KNOBS.items()]
    for process in start_two("--model=Tiny", "--job_log_dir=job", "--fdl.num_epochs=1", *flags):
        finish(process)
    assert sum(row["weight"] for row in metrics("job")) == TOKENS


@pytest.mark.parametrize(
    ("knobs", "complaint"),
    [
        ({"num_epochs": 1, "num_train_steps": 3}, "both set"),
        ({"num_epochs": 1, "train_files": {"rows.jsonl": 1, "pydoc:train": 2}}, "contradicts"),
        ({"eval_fraction": 0.2, "eval_files": "rows.jsonl"}, "both set"),
        ({"decay_steps": 6}, "do not fit"),
        ({"decay_steps": 2, "schedule": "constant"}, "contradicts"),
        ({"mixture_schedule": {3: {"other.jsonl": 1}}}, "other.jsonl"),
        ({"chat_template_kwargs": {"a": 1}}, "no chat template"),
        ({"tokenizer": "bpe"}, "needs a vocab_size"),
        ({"lr": 1}, "it is learning_rate"),
        ({"gradient_accumulation_steps": 2}, "microbatches"),
    ],
)
def test_contradictions_are_refused(knobs, complaint):
    write_lines("rows.jsonl", ROWS)
    with pytest.raises(UserError, match=complaint):
        meshloop.train_and_evaluate(Tiny(**KNOBS | knobs), "job")


def test_after_a_change_of_mixture_each_source_goes_on_where_it_was():
    for name in "ab":
        write_lines(f"{name}.jsonl", [{"prompt": name, "completion": f"{n:02}"} for n in range(40)])
    schedule = json.loads('{"10": {"a.jsonl": 1, "b.jsonl": 3}, "20": {"b.jsonl": 1}}')
    data = dataset(
        {"a.jsonl": 3, "b.jsonl": 1}, mixture_schedule=schedule, is_training=True, packing=False
    )
    whole = segments(batches(data, 22))
    counts = [collections.Counter(row[0][0] for row in whole[at : at + 40]) for at in (0, 40, 80)]
    assert [(count[97], count[98]) for count in counts] == [(30, 10), (10, 30), (0, 8)]
    assert len({tuple(row[0]) for row in whole[:80]}) == 80
    for step in (9, 10, 11):
        assert segments(batches(data, 3, start=4 * step)) == whole[4 * step : 4 * step + 12]


@pytest.mark.extended
def test_a_finished_run_is_extended_from_before_its_decay_and_logs_its_layers():
    knobs = {"schedule": "wsd", "decay_steps": 2, "layer_stats": True}
    meshloop.train_and_evaluate(Tiny(**knobs), "job")
    meshloop.train_and_evaluate(Tiny(num_train_steps=8), "job", restore_checkpoint_step=4)
    meshloop.train_and_evaluate(Tiny(num_train_steps=8, **knobs), "long")
    assert_same_state(arrays("job", 8), arrays("long", 8))
    rows = metrics("job")
    rates = [row["learning_rate"] / Tiny.learning_rate for row in rows]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.5])
    parts = [value for name, value in rows[-1].items() if name.startswith("grad_norm/")]
    assert len(parts) == 3 and np.linalg.norm(parts) == pytest.approx(
        rows[-1]["grad_norm"], rel=1e-5
    )
    weights = arrays("job", 8)["params.embedding"]
    assert rows[-1]["weight_norm/embedding"] == pytest.approx(np.linalg.norm(weights), rel=1e-5)


def test_evaluation_never_holds_out_rows_that_were_trained_on():
    write_lines("rows.jsonl", ROWS)
    meshloop.train_and_evaluate(Tiny(num_train_steps=1, eval_fraction=0.4, **KNOBS), "job")
    assert meshloop.evaluate(Tiny(eval_fraction=0.2, **KNOBS), "job")["validation"]
    with pytest.raises(UserError, match=r"was trained on, since its job held out 0\.4"):
        meshloop.evaluate(Tiny(eval_fraction=0.6, **KNOBS), "job")
