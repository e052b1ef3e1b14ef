"""`preview`, `status` and help, and the scoring of generated answers."""

import json
import pathlib
import re
import signal

import numpy as np
import pytest
from hub_support import write_model
from meshloop.configs import hf, vision
from meshloop.registry import registered
from meshloop.trainer.config.help import sentence_for
from meshloop.trainer.data.text.answers import graded
from meshloop.trainer.tools import preview
from PIL import Image
from support import Tiny, finish, records, run, start, wait_for, write_lines

import meshloop


def test_preview_shows_the_template_its_variables_and_what_is_scored():
    pathlib.Path("t.jinja").write_text(
        "{{ lead }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    turns = [{"from": "human", "value": "é"}, {"from": "gpt", "value": "ü"}] * 2
    rows = [
        {"conversations": turns},
        {"conversations": turns, "chat_template_kwargs": {"lead": "B"}},
    ]
    knobs = {"chat_template": "t.jinja", "chat_template_kwargs": {"lead": "A"}, "num_epochs": 9}
    experiment = hf.Finetune(
        pretrained=write_model(), train_files=write_lines("a.jsonl", rows), **knobs
    )
    facts = meshloop.preview(experiment, "job")["datasets"]["train"]
    text = "user:é<|im_end|>assistant:ü<|im_end|>" * 2
    assert [(x["text"], x["scored"]) for x in facts["examples"]] == [
        (lead + text, ["ü<|im_end|>"] * 2) for lead in "AB"
    ]
    assert (facts["rows"], facts["tokens"], facts["num_train_steps"]) == (2, 86, 2)
    assert not pathlib.Path("job").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_preview_estimates_a_large_source_from_its_start(name, monkeypatch):
    write_lines("a.jsonl", [{"text": f"{n:100}"} for n in range(20_000)])
    pathlib.Path("a.txt").write_text("word " * 500_000)
    experiment = Tiny(train_files=name, eval_fraction=0.25)
    estimated = meshloop.preview(experiment)["datasets"]
    monkeypatch.setattr(preview, "_MAX_BYTES_COUNTED", 2**30)
    for own, exact in zip(
        estimated.values(), meshloop.preview(experiment)["datasets"].values(), strict=True
    ):
        assert own["estimated"] and not exact["estimated"]
        for size in ("rows", "tokens", "steps"):
            assert own[size] == pytest.approx(exact[size], rel=0.1)


def test_a_learned_tokenizer_is_the_same_in_every_process():
    flags = "--mode=preview", "--model=Tiny", "--fdl.tokenizer=bpe", "--fdl.vocab_size=600"
    ours = meshloop.preview(Tiny(tokenizer="bpe", vocab_size=600))
    assert json.loads(run(*flags, "--output_format=json").splitlines()[-1]) == ours
    assert (
        ours["datasets"]["train"]["tokens"]
        < 0.5 * meshloop.preview(Tiny)["datasets"]["train"]["tokens"]
    )


@pytest.mark.extended
def test_status_follows_a_job_through_its_states():
    def launched():
        process = start("--model=Tiny", "--job_log_dir=job", "--fdl.num_train_steps=1000000")
        wait_for(
            lambda: pathlib.Path("job/status").exists() and meshloop.status("job")["seconds_left"],
            process,
        )
        assert meshloop.status("job")["state"] == "running"
        return process

    process = launched()
    process.send_signal(signal.SIGTERM)
    finish(process, 75)
    facts = json.loads(run("--mode=status", "--job_log_dir=job", "--output_format=json"))
    assert (facts["state"], facts["step"]) == ("stopped", facts["checkpoints"][-1])
    process = launched()
    process.kill()
    finish(process, -9)
    assert meshloop.status("job")["state"] == "failed"


def test_compare_draws_rewards_where_there_are_any(capsys):
    for job in "ab":
        for part, row in (("train", {"loss": 0.0}), ("eval_test_validation", {})):
            (folder := pathlib.Path(job, "summaries", part)).mkdir(parents=True)
            write_lines(folder / "metrics.jsonl", [row | {"step": n, "reward": n} for n in (1, 2)])
    meshloop.compare("a,b")
    titles = re.findall(r"^\w+ \w+$", capsys.readouterr().out, re.M)
    assert titles == ["train reward", "eval_validation reward"]


def test_every_built_in_knob_has_a_sentence():
    for name, model in registered().items():
        if name.split(".")[0] in ("lm", "hf", "vision"):
            assert not [
                knob for knob in model.knobs() if not sentence_for(model, knob).endswith(".")
            ]
    assert sentence_for(Tiny, "top_k") in run("--model=Tiny", "--help")


@pytest.mark.parametrize(
    ("text", "reference", "matches"),
    [
        ("#### 3\nNo.\n#### 1000.", "2+2=4\n#### 1,000", True),
        ("#### 4\n#### 5", "#### 4", False),
        ("#### 18.0", "18", True),
        ("18", "#### 18", False),
        (None, "#### 18", False),
    ],
)
def test_the_last_matches_are_compared(text, reference, matches):
    assert graded(text, reference, r"#### (-?[\d.,]+)")["exact_match"] is matches


def test_few_shot_prompts_come_from_the_training_rows_but_never_the_row_itself():
    rows = [{"question": f"{n}+1", "answer": f" #{n + 1}"} for n in range(4)]
    knobs = {
        "train_files": write_lines("a.jsonl", rows),
        "decode_files": "a.jsonl",
        "num_fewshot": 2,
    }
    knobs |= {
        "row_template": {"prompt": "{question}=", "completion": "{answer}"},
        "max_new_tokens": 3,
    }
    meshloop.decode(
        hf.Pretrained(pretrained=write_model(), answer_pattern=r"#(\d)", **knobs), "job"
    )
    found = records("job", "decoder", 0)
    assert [found[0]["prompt"], found[3]["prompt"]] == [
        "1+1= #2\n\n2+1= #3\n\n0+1=",
        "0+1= #1\n\n1+1= #2\n\n3+1=",
    ]
    assert (found[3]["reference"], found[3]["answer"]) == (" #4", None)


def test_a_folder_for_each_class_trains_and_is_scored_by_name():
    chance = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        pathlib.Path("images", name).mkdir(parents=True)
        for number in range(8):
            pixels = chance.integers(0, 100, (10 + number, 12, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(f"images/{name}/{number}.{'png' if number % 2 else 'JPG'}")
    knobs = {
        "image_shape": (8, 8, 3),
        "num_layers": 1,
        "batch_size": 8,
        "optimizer": "adamw",
        "warmup_steps": 1,
    }
    experiment = vision.ImageFolder(train_files="images", eval_fraction=0.25, num_epochs=8, **knobs)
    result = meshloop.train_and_evaluate(experiment, "job")
    assert (result["step"], result["eval_test"]["accuracy"]) == (18, 1)
    found = records("job", "eval", 18)
    assert len(found) == 6
    assert all(
        pathlib.Path(x["file"]).parent.name == x["class"] == x["predicted_class"] for x in found
    )
