import pathlib
import re
import shutil

import pytest
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.inference.generator import TextGenerator
from meshloop.trainer.job.folder import Job
from meshloop.trainer.loops.evaluate import Evaluation
from support import Tiny, metrics, records, write_lines

import meshloop
from meshloop import UserError

SHARDED = {"fsdp": 2, "tensor": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    meshloop.train_and_evaluate(Tiny(num_train_steps=4, init_std=0.3), folder)
    return folder


@pytest.fixture
def job(trained):
    return shutil.copytree(trained, pathlib.Path("job"))


def test_a_prime_sized_set_scores_the_same_at_any_batch_size(job):
    texts = [f"document {n} " * (n % 5 + 1) for n in range(41)]
    path = write_lines("a.jsonl", [{"text": text} for text in texts])
    found = []
    for knobs in (
        {"batch_size": 1},
        {"batch_size": 7, "mesh": None, "microbatches": 2},
        {"batch_size": 64, "mesh": SHARDED, "packing": False},
    ):
        [row] = meshloop.evaluate(Tiny(eval_files=path, **knobs), job, restore_checkpoint_step=4)[
            "validation"
        ]
        examples = records(job, "eval", 4)
        assert row["weight"] == sum(len(text) - 1 for text in texts)
        assert [example["id"] for example in examples] == list(range(41))
        found.append([row["loss"], *(example["loss"] for example in examples)])
    assert found[1] == pytest.approx(found[0], abs=1e-5)
    assert found[2] == pytest.approx(found[0], abs=1e-5)


def test_work_is_done_once_unless_the_data_changes(job, monkeypatch):
    computed, compute = [], Evaluation.compute
    monkeypatch.setattr(
        Evaluation,
        "compute",
        lambda self, w, stop: computed.append(w.step) or compute(self, w, stop),
    )
    experiment = Tiny(eval_files=write_lines("a.jsonl", [{"text": "first"}]))
    assert meshloop.evaluate(experiment, job) == meshloop.evaluate(experiment, job)
    assert computed == [2, 4]
    write_lines("a.jsonl", [{"text": "the second"}])
    meshloop.evaluate(experiment, job)
    assert computed == [2, 4, 2, 4]
    assert [(row["step"], row["weight"]) for row in metrics(job, "eval_test_validation")] == [
        (2, 9),
        (4, 9),
    ]


@pytest.mark.extended
def test_each_prompt_is_decoded_once_and_alike_on_both_backends(job):
    pathlib.Path("prompts.txt").write_text("".join(f"prompt {n}\n\n" for n in range(41)))
    found = []
    for mesh in (None, SHARDED):
        shutil.rmtree(job / "decoder_out", ignore_errors=True)
        meshloop.decode(Tiny(decode_files="prompts.txt", decode_slots=8, mesh=mesh), job, once=True)
        found.append(records(job, "decoder", 4))
    assert [(row["id"], row["prompt"]) for row in found[0]] == [
        (n, f"prompt {n}") for n in range(41)
    ]
    assert found[0] == found[1]
    assert len({tuple(row["tokens"]) for row in found[0]}) > 30


@pytest.mark.extended
def test_refused_requests_do_not_stop_the_others(job):
    rows = [
        {"prompt": ""},
        {"prompt": "x" * 40},
        {"prompt": "x" * 16, "max_new_tokens": 5},
        {"prompt": "a", "top_p": 2},
        {"id": "fine", "prompt": "a", "temperature": 0, "reference": "no such text"},
    ]
    knobs = {
        "decode_files": write_lines("a.jsonl", rows),
        "page_size": 4,
        "num_pages": 4,
        "mesh": SHARDED,
    }
    for _ in range(2):
        with pytest.raises(UserError, match="4 of 5 requests were refused"):
            meshloop.decode(Tiny(**knobs), job, once=True)
    *refused, fine = records(job, "decoder", 4)
    for row, complaint in zip(
        refused, ["empty", "40 tokens.* 32", "5 pages.* has 4", "top_p"], strict=True
    ):
        assert re.search(f"a.jsonl, line {row['id'] + 1}: .*{complaint}", row["error"])
    assert (fine["id"], len(fine["tokens"]), fine["exact_match"]) == ("fine", 4, False)

    write_lines("a.jsonl", [rows[-1], rows[-1] | {"reference": fine["text"]}])
    assert meshloop.decode(Tiny(**knobs), job, once=True)["prompts"][0]["exact_match"] == 0.5


def test_an_interrupted_decode_resumes(job, monkeypatch):
    path = write_lines("a.jsonl", [{"prompt": f"prompt {n}"} for n in range(30)])
    experiment = Tiny(decode_files=path, decode_slots=8, mesh=SHARDED)
    meshloop.decode(experiment, "whole", once=True, restore_checkpoint_dir=job)
    started, prepare = [], TextGenerator.prepare

    def fail_once(self, number, row):
        started.append(number)
        if len(started) == 20:
            raise KeyboardInterrupt
        return prepare(self, number, row)

    monkeypatch.setattr(TextGenerator, "prepare", fail_once)
    with pytest.raises(KeyboardInterrupt):
        meshloop.decode(experiment, job, once=True)
    assert not records(job, "decoder", 4)
    with next(job.glob("decoder_out/prompts/.*draft")).open("ab") as draft:
        draft.write(b'{"id": 99, "tor')
    meshloop.decode(experiment, job, once=True)
    assert started[20] > 0
    assert records(job, "decoder", 4) == records("whole", "decoder", 4)


def test_the_predictor_streams_what_it_predicts(job):
    predictor = meshloop.Predictor(Tiny, job, mesh=SHARDED, max_new_tokens=12)
    first, second = predictor.predict(["The ", "A"], seed=3)
    assert "".join(predictor.stream("A", seed=3)) == second != first
    abandoned = predictor.stream("The ", seed=3)
    next(abandoned)
    abandoned.close()
    assert not predictor.generator.schedulers[0].pool.holders
    with pytest.raises(UserError, match="Prompt 1: The prompt is empty"):
        predictor.predict(["a", ""])
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        predictor.predict(["a"], temprature=1)


def test_a_dead_trainer_ends_its_followers_with_an_error(job):
    Job(job).mark_training(finished=False)
    with pytest.raises(RunError, match="No sign of a trainer"):
        meshloop.evaluate(Tiny, job, runtime={"follow_timeout_seconds": 0.1})
    assert [row["step"] for row in metrics(job, "eval_test_validation")] == [2, 4]


def test_what_a_live_follower_has_yet_to_read_is_kept(job):
    knobs = {"save_max_to_keep": 1, "save_keep_interval_duration": None}
    with Job(job).followed(lambda: 2):
        meshloop.train_and_evaluate(Tiny(num_train_steps=6, **knobs), job)
    assert [row["step"] for row in meshloop.evaluate(Tiny, job)["validation"]] == [4, 6]
