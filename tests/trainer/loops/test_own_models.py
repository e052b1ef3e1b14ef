"""What a model's author gets: the method runner, infer, verify, sweep and plain errors."""

import json
import pathlib
import re

import jax
import numpy as np
import pyarrow.parquet
import pytest
from meshloop.trainer.core.errors import RunError
from own_models import Own
from support import Tiny, checkpoint_path, read_lines, records, write_lines

import meshloop
from meshloop import UserError

BATCH = {"inputs": np.arange(15).reshape(3, 5) % 7}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    meshloop.train_and_evaluate(Own(mesh=None), folder)
    return folder


@pytest.mark.parametrize("partition", ["full", "batch", "replicated"])
@pytest.mark.parametrize("mesh", [None, {"data": 2, "tensor": 2}])
def test_the_runner_takes_fewer_rows_than_devices(job, mesh, partition):
    runner = meshloop.InferenceRunner(Own, job, mesh=mesh, input_partition=partition)
    run = runner.create_method_runner(
        method="predict", scale=2.0, drop_module_outputs=lambda path: path != "head/__call__"
    )
    output = run(BATCH | {"name": ["a", "b", "c"]})
    logits = runner.model.apply(
        {"params": jax.device_get(runner.params)}, BATCH, method="compute_predictions"
    )
    np.testing.assert_allclose(output.output_batch["first"], 2 * logits[:, 0, 0], atol=1e-6)
    assert output.module_outputs.keys() == {"head"}
    np.testing.assert_allclose(output.module_outputs["head"]["__call__"], logits, atol=1e-6)
    assert output.summaries["size"].shape == () and output.input_batch["name"] == ["a", "b", "c"]


def test_the_runner_casts_partitions_draws_fresh_keys_and_lists_methods(job):
    runner = meshloop.InferenceRunner(Own, job, dtype="bfloat16", output_partition="full")
    assert {str(x.dtype) for x in jax.tree.leaves(runner.params)} == {"bfloat16"}
    run, again = (
        runner.create_method_runner(method="summarize", prng_key=jax.random.key(1)) for _ in "12"
    )
    first, second, repeated = (
        r({"x": np.ones(8, np.float32), "s": 1.0}) for r in (run, run, again)
    )
    outputs = first.output_batch
    assert outputs["total"] == 8 and outputs["x"].dtype == "bfloat16" and not first.module_outputs
    assert outputs["x"].sharding.shard_shape((8,)) == (2,)
    assert second.output_batch["noise"] != outputs["noise"] == repeated.output_batch["noise"]
    with pytest.raises(AttributeError, match=r"Did you mean 'predict'.*decode, predict"):
        runner.create_method_runner(method="predcit")


def test_infer_writes_each_example_once_in_either_format_and_a_model_may_decode(job):
    meshloop.infer(Own(mesh=None), job)
    meshloop.infer(Own(batch_size=16), job, output_format="parquet")
    rows = read_lines(job / "output/test/predict_6.jsonl")
    assert [(row["id"], row["name"]) for row in rows] == [(n, f"row {n}") for n in range(41)]
    table = pyarrow.parquet.read_table(job / "output/test/predict_6.parquet").to_pylist()
    assert table == [row | {"first": pytest.approx(row["first"], abs=1e-6)} for row in rows]
    meshloop.decode(Own, job, once=True)
    letters = [row["letter"] for row in records(job, "decoder", 6)]
    assert letters == ["abcdefg"[row["likeliest"][-1]] for row in rows]


def test_the_decoder_scores_as_it_evaluates_and_embeds():
    rows = [
        {"text": "long " * 20, "note": "kept"},
        {"prompt": "ab", "completion": "cde", "id": "x"},
    ]
    rows += [{"prompt": "a", "choices": ["b", "cd"], "label": 1}, {"text": ""}]
    experiment = Tiny(eval_files=write_lines("a.jsonl", rows), num_train_steps=0)
    meshloop.train_and_evaluate(experiment, "job")
    meshloop.evaluate(experiment, "job")
    for method in ("score", "embed"):
        meshloop.infer(experiment, "job", method=method)
    scores, expected = read_lines("job/output/validation/score_0.jsonl"), records("job", "eval", 0)
    assert [row["id"] for row in scores] == [0, "x", 2, 3]
    assert scores[0]["note"] == "kept" and "error" in scores[3]
    for ours, theirs in zip(scores[:2], expected, strict=False):
        assert len(ours["token_logprobs"]) == ours["num_tokens"] == theirs["weight"]
        assert ours["logprob"] == pytest.approx(-theirs["loss"] * theirs["weight"], rel=1e-5)
    assert scores[2]["logprob"] == pytest.approx(expected[2]["choice_logprobs"], rel=1e-5)
    assert len(read_lines("job/output/validation/embed_0.jsonl")[0]["embedding"]) == 16


@pytest.mark.parametrize(
    ("bug", "check"),
    [
        ("batch mean", "pmap and SPMD agree"),
        ("mean", "accumulation agrees"),
        ("rows", "padding changes nothing"),
        ("unused", "every trainable weight gets a gradient"),
        ("future", "no token sees the future"),
        ("restart", "a resume is exact"),
    ],
)
def test_verify_names_a_planted_bug(bug, check):
    with pytest.raises(RunError, match=check) as failure:
        meshloop.verify(Own(bug=bug))
    assert failure.value.exit_status == 1
    assert "mean" in bug or str(failure.value) == f"Checks that failed: {check}."


def test_verify_passes_a_sound_model_and_finds_a_flipped_bit():
    meshloop.train_and_evaluate(Own(save_interval_steps=3), "job")
    assert len(meshloop.verify(Own, "job")) == 2 + 7
    (checkpoint_path("job", 3) / "assets.json").write_text("{|")
    with pytest.raises(RunError, match=r"failed: checkpoint 3 matches its checksums\.$"):
        meshloop.verify(None, "job")


@pytest.mark.parametrize(
    ("bug", "advice"),
    [
        ("bare loss", r"Bigram.compute_loss must return \(metrics, per_row\)"),
        ("branch", r"(?s)own_models.py, line \d+: if self.bug.*jnp.where.*inputs: int"),
        ("ragged", r"changed from inputs: int64\[5\].* to inputs: int64\[6\]"),
    ],
)
def test_a_broken_contract_is_told_in_the_authors_terms(bug, advice):
    with pytest.raises(UserError, match=advice) as failure:
        meshloop.train_and_evaluate(Own(bug=bug), "job")
    assert len(str(failure.value).splitlines()) <= 3


def test_a_grid_is_pruned_ranked_and_resumed(capsys):
    experiment, rates = Own(eval_interval_steps=2), [0.1, 0.05, 5.0]
    trials = meshloop.sweep(experiment, "job", space={"learning_rate": rates}, prune=True)
    assert [(t["knobs"]["learning_rate"], t["state"], t["step"]) for t in trials] == [
        (0.05, "done", 6),
        (0.1, "done", 6),
        (5.0, "pruned", 2),
    ]
    assert re.search(r"trial_001 +[\d.]+ +done +6 +0.05", capsys.readouterr().out)
    assert meshloop.sweep(experiment, "job", space={"learning_rate": rates}) == trials
    assert "Job folder" not in capsys.readouterr().err
    more = meshloop.sweep(experiment, "job", space={"learning_rate": "log(0.01,1)"}, num_trials=4)
    assert len(more) == len(json.loads(pathlib.Path("job/sweep.json").read_text())["trials"]) == 4
    assert checkpoint_path("job/trial_003", 6).exists()


def test_chosen_steps_are_profiled_without_the_evaluation_after_them(capsys):
    meshloop.train_and_evaluate(Own, "job", eval_on_test=True, runtime={"profile_steps": [5, 6]})
    told = capsys.readouterr().err
    assert told.index("Wrote a profile") < told.index("eval test")
    assert list(pathlib.Path("job").glob("summaries/train/plugins/profile/*/*.xplane.pb"))
