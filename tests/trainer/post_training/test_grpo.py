import pathlib
import signal

import numpy as np
import post_training_support
import pytest
from hub_support import edit_json, write_model
from meshloop.configs import hf
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.loops import generators
from meshloop.trainer.tasks.policy_gradient import GroupPolicyGradient
from post_training_support import (
    ONE_SGD_STEP,
    PLAIN,
    Lower,
    assert_close_weights,
    weights_of,
    write_prompts,
)
from support import (
    arrays,
    assert_same_state,
    finish,
    metrics,
    read_lines,
    records,
    run,
    start,
    start_two,
    steps,
    wait_for,
    write_lines,
)
from text_support import CHATML, byte_tokenizer

import meshloop


@pytest.fixture
def knobs():
    knobs = {"pretrained": str(write_model()), "train_files": write_prompts()}
    return PLAIN | knobs | {"mesh": {"fsdp": -1}}


def train(job, knobs, kind=Lower, **flags):
    meshloop.train_and_evaluate(kind(**knobs), job_log_dir=job, **flags)
    return metrics(job)


def rollouts(job, step):
    return read_lines(f"{job}/rollouts/rollouts_{step}.jsonl")


def test_advantages():
    def advantages(rewards, scale):
        objective = GroupPolicyGradient(distribution=None, advantage_scale=scale)
        return objective.advantages(np.array(rewards, float))

    rewards = [[-1, -3, None], [0.1, 0.1, 0.1], [None, None, None], [5, None, None]]
    assert advantages(rewards, "none").tolist() == [[1, -1, 0], *[[0, 0, 0]] * 3]
    for scale, deviation in (
        ("group", 2**0.5),
        ("batch", np.std([-1, -3, 0.1, 0.1, 0.1, 5], ddof=1)),
    ):
        np.testing.assert_allclose(
            advantages(rewards, scale), advantages(rewards, "none") / (deviation + 1e-4)
        )
    assert not advantages([[None, None]], "batch").any()


class Several(Lower):
    reward_weights = {"first": 2}

    def reward_first(self, row, text):
        return len(text) if row["id"] == "p0" else None


def test_the_update_scores_what_was_sampled_and_a_resume_is_exact(knobs):
    knobs |= {"pretrained": str(write_model("padded", vocab_size=320)), "lora_rank": 2}
    knobs |= {"temperature": 0.6, "top_k": 30, "top_p": 0.9, "banned_tokens": [97]}
    knobs |= {"kl_weight": 0.1, "learning_rate": 0.02, "num_train_steps": 4, "mesh": None}
    knobs |= {"train_files": write_prompts(2), "save_interval_steps": 2}
    rows = train("whole", knobs, Several)
    assert max(row["logprob_gap"] for row in rows) < 1e-5 and not any(r["clipped"] for r in rows)
    assert rows[0]["kl"] == 0 and rows[-1]["kl"] > 1e-3

    answers = rollouts("whole", 1)
    for answer in answers:
        parts = answer["rewards"]
        assert answer["reward"] == pytest.approx(parts["main"] + 2 * (parts["first"] or 0))
    first = [x["rewards"]["first"] for x in answers if x["id"] == "p0"]
    assert rows[0]["reward/first"] == pytest.approx(np.mean(first))
    assert rows[0]["reward"] == pytest.approx(np.mean([x["reward"] for x in answers]))

    train("resumed", knobs, Several, restore_checkpoint_dir="whole", restore_checkpoint_step=2)
    assert_same_state(arrays("resumed", 4), arrays("whole", 4))
    early, late = weights_of("whole", 2), weights_of("whole", 4)
    assert all(("lora" in name) != np.array_equal(x, late[name]) for name, x in early.items())


class Constant(Lower):
    def reward(self, row, text):
        return 0.1


def test_equal_rewards_give_no_gradient_and_rollouts_never_repeat(knobs):
    same = write_lines("same.jsonl", [{"prompt": "abc"}] * 2)
    rows = train("job", knobs | {"train_files": same, "num_train_steps": 2, "mesh": None}, Constant)
    assert [(x["loss"], x["grad_norm"], x["groups_without_signal"]) for x in rows] == [
        (0, 0, 1)
    ] * 2
    texts = [x["text"] for step in (1, 2) for x in rollouts("job", step) if len(x["text"]) > 2]
    assert len(set(texts)) == len(texts) > 6


def test_any_end_token_finishes_a_rollout_and_is_scored(knobs):
    """Every token but ASCII's ends an answer, so an answer's text tells its length."""
    tokenizer = byte_tokenizer(CHATML)
    ascii_ids = {tokenizer.encode(chr(code))[0] for code in range(128)}
    ends = sorted(set(range(tokenizer.vocab_size)) - ascii_ids)
    edit_json("model/generation_config.json", eos_token_id=ends)
    knobs |= {"num_train_steps": 1, "max_new_tokens": 2, "group_size": 16, "mesh": None}

    class Ends(Lower):
        def reward(self, row, text):
            return len(text)

    [row] = train("job", knobs, Ends)
    assert {x["finish_reason"] for x in rollouts("job", 1)} == {"stop", "length"}
    assert row["weight"] == sum(
        min(len(x["text"]) + 1, 2) for x in rollouts("job", 1) if x["advantage"]
    )
    assert any(x["finish_reason"] == "stop" and x["text"] for x in rollouts("job", 1))


@pytest.mark.parametrize(
    "fault, words", [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: np.nan, "gave nan")]
)
def test_a_failing_reward_stops_the_run_after_a_checkpoint(knobs, fault, words):
    seen = []

    class Failing(Lower):
        def reward(self, row, text):
            seen.append(row["id"])
            return fault() if len(seen) > 8 else len(text)

    with pytest.raises(RunError, match=words) as caught:
        train("job", knobs | {"mesh": None}, Failing)
    assert f"id '{seen[-1]}'" in str(caught.value) and "prompts.jsonl, line" in str(caught.value)
    assert steps("job") == [1]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"temperature": 0}, "temperature above 0"),
        ({"repetition_penalty": 1.1}, "needs repetition_penalty=1.0"),
        ({"dropout": 0.1}, "dropout=0"),
        ({"reward_weights": {"mian": 1}}, "Did you mean 'main'"),
        ({"reward_model": "model"}, "sequence classifier with one output"),
        ({"max_new_tokens": 128}, "leaves a prompt no room"),
        ({"decode_context": 8}, "decode_context=8 would cut answers short"),
        ({"num_fewshot": 1}, "num_fewshot has no effect on rollouts"),
    ],
)
def test_mistakes_are_named(knobs, changes, words):
    with pytest.raises(meshloop.UserError, match=words):
        train("job", knobs | changes)
    assert not pathlib.Path("job").exists()


@pytest.mark.parametrize(("asked", "context"), [(None, 64), (50, 50)])
def test_the_engine_has_the_context_that_is_asked_for(knobs, monkeypatch, asked, context):
    def report(model, params, mesh, settings, *rest):
        raise RunError(f"an engine of {settings.decode_context} tokens")

    monkeypatch.setattr(generators, "Engine", report)
    with pytest.raises(RunError, match=f"an engine of {context} tokens"):
        train("job", knobs | {"decode_context": asked})


def test_the_default_reward_needs_a_reference_and_evaluation_reports_it(knobs):
    knobs |= {"max_new_tokens": 8, "mesh": None}
    with pytest.raises(meshloop.UserError, match="8 of 8 rows have no reference"):
        train("job", knobs, hf.GRPO)
    held_out = write_lines("held.jsonl", [{"prompt": "abc", "reference": "x: 3"}] * 4)
    knobs |= {"train_files": None, "eval_files": held_out, "num_samples": 64}
    meshloop.evaluate(hf.GRPO(**knobs, answer_pattern=r"\d"), job_log_dir="job")
    answers = records("job", "eval", 0)
    right = [[c for c in x["text"] if c.isdecimal()][-1:] == ["3"] for x in answers]
    assert len(answers) == 256 and any(right) and [x["reward"] for x in answers] == right
    assert metrics("job", "eval_test_validation")[0]["reward"] == np.mean(right)


@pytest.mark.extended
def test_steps_do_not_depend_on_how_they_are_split(knobs):
    knobs |= ONE_SGD_STEP | {"learning_rate": 0.05, "updates_per_rollout": 3, "kl_weight": 0.1}
    [expected] = train("plain", knobs)
    assert expected["clipped"] > 0 and expected["logprob_gap"] < 1e-5
    setups = [
        {"mesh": None, "packing": False},
        {"mesh": {"fsdp": 2, "tensor": 2}, "microbatches": 2},
    ]
    for number, setup in enumerate(setups):
        [row] = train(f"job{number}", knobs | setup)
        assert row["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert_close_weights(weights_of(f"job{number}", 1), weights_of("plain", 1))


def command(*more):
    model = f"--module={post_training_support.__file__}", "--model=Lower"
    knobs = f"--fdl.pretrained={write_model()}", f"--fdl.train_files={write_prompts()}"
    return *model, *knobs, "--fdl.learning_rate=1e-3", "--fdl.kl_weight=0.05", *more


@pytest.mark.extended
def test_a_killed_run_ends_as_an_unbroken_one():
    flags = command("--fdl.num_train_steps=120", "--fdl.save_interval_steps=7")
    run(*flags, "--job_log_dir=whole")
    for step in (17, 60):
        process = start(*flags, "--job_log_dir=killed")
        wait_for(pathlib.Path(f"killed/rollouts/rollouts_{step}.jsonl").exists, process)
        process.kill()
        finish(process, -signal.SIGKILL)
    run(*flags, "--job_log_dir=killed")
    assert_same_state(arrays("killed", 120), arrays("whole", 120))
    curves = [[row["reward"] for row in metrics(job)] for job in ("killed", "whole")]
    assert curves[0] == curves[1] and np.mean(curves[0][-10:]) > 2 * np.mean(curves[0][:10])


@pytest.mark.extended
@pytest.mark.parametrize("mesh", ["{data: -1}", "{fsdp: -1}"])
def test_two_processes_equal_one(mesh):
    flags = command("--fdl.num_train_steps=2", "--fdl.optimizer=sgd", "--fdl.batch_size=3")
    flags += "--fdl.eval_fraction=0.25", f"--fdl.mesh={mesh}"
    run(*flags, "--job_log_dir=one")
    for process in start_two(*flags, "--job_log_dir=two"):
        finish(process)
    assert rollouts("two", 2) == rollouts("one", 2)
    assert records("two", "eval", 2) == records("one", "eval", 2)
    assert_close_weights(weights_of("two", 2), weights_of("one", 2), 1e-6)
