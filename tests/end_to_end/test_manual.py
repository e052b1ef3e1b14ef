"""The manual's examples, run as a reader would run them."""

import json
import os
import pathlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from docs_support import blocks, write_example
from hub_support import write_model
from meshloop.trainer.data.io.sources import pydoc_text
from peer_support import SMOLLM, reference, their_loss_sum
from post_training_support import pair_rows
from support import ROOT, metrics, read_lines, run, write_lines
from text_support import byte_tokenizer


def commands(page, number):
    return [shlex.split(line)[2:] for line in blocks(page, "")[number].splitlines()]


@pytest.mark.extended
def test_add_a_model():
    write_example("models.md")
    outputs = [run(*command, devices=4) for command in commands("models.md", 0)]
    assert outputs[0].count("ok   ") == 6
    job = pathlib.Path("runs/curve.Curve")
    [score] = metrics(job, "eval_test_test")
    assert score["loss"] < 0.01 and score["weight"] == 41
    rows = read_lines(job / "output/test/predict_300.jsonl")
    assert [(row["id"], row["name"]) for row in rows] == [(n, f"point {n}") for n in range(41)]
    expected = np.sin(np.arange(41) * 0.618 % 1 * 4 - 2)
    assert np.mean((expected - [row["y"] for row in rows]) ** 2) == pytest.approx(
        score["loss"], rel=1e-3
    )

    script = [sys.executable, "-c", blocks("models.md")[1]]
    printed = subprocess.check_output(script, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert "(3, 32)" in printed


@pytest.mark.extended
def test_add_an_experiment():
    write_example("experiments.md")
    [command] = commands("experiments.md", 1)
    assert "mine.Deeper" in run(*command, "--fdl.num_train_steps=1", "--fdl.optimizer=sgd")
    assert "num_layers = 6" in pathlib.Path("runs/mine.Deeper/model_params.txt").read_text()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(p, link) for p in pages for link in re.findall(r"\]\((?!http)(.*?)\)", p.read_text())]
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles], (
                link
            )
    assert len(links) > 20


@pytest.fixture
def changes():
    pathlib.Path("changes.py").write_text("\n\n".join(blocks("change-the-model.md")))
    return "--module=changes.py"


@pytest.mark.extended
@pytest.mark.parametrize("name", ["Bottlenecked", "Biased", "LocalAndGlobal", "WithLion"])
def test_change_the_model(changes, name):
    small = changes, f"--model={name}", "--fdl.seq_len=32", "--fdl.model_dim=32"
    if name == "WithLion":
        run(*small, "--fdl.num_train_steps=20", "--job_log_dir=job")
        assert metrics("job")[-1]["loss"] < 5.2
    else:
        assert run(*small, "--mode=verify").count("ok   ") == 8


@pytest.mark.extended
def test_the_hook_ends_training(changes):
    assert "Done: step 5 " in run(changes, "--model=Impatient", "--fdl.learning_rate=1e-3")


@pytest.mark.extended
def test_the_family_equals_transformers_on_import_and_after_export(changes):
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
    multipliers |= {"attention_multiplier": 0.7, "logits_scaling": 2.0}
    folder = write_model(model_type="granite", **multipliers)
    ids = list(range(40, 70))
    np.save("a.npy", ids)
    data = changes, "--model=hf.Finetune", "--fdl.eval_files=a.npy", "--fdl.dtype=float32"
    knobs = f"--fdl.pretrained={folder}", "--fdl.train_files=a.npy", "--fdl.seq_len=32"
    run(*data, *knobs, "--fdl.num_train_steps=2", "--fdl.lora_rank=2", "--fdl.learning_rate=0.1")
    run(*data, "--mode=eval")
    run(*data, "--mode=export", "--output_dir=out")
    run(*data, *knobs, "--model=hf.Pretrained", "--mode=eval")
    for job, name in (("hf.Pretrained", folder), ("hf.Finetune", "out")):
        [row] = metrics(f"runs/{job}", "eval_test_validation")
        assert row["loss"] == pytest.approx(their_loss_sum(reference(name), ids) / 29, abs=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_fine_tune_from_start_to_end(real):
    words = sorted(set(re.findall(r"\b[a-z]{4,8}\b", pydoc_text(held_out=False))))[::5][:200]
    rows = [
        {"instruction": "Name the first letter.", "input": w, "output": f"It is {w[0]}."}
        for w in words
    ]
    pathlib.Path("alpaca.json").write_text(json.dumps(rows, indent=2))
    tiny = write_model(tokenizer=byte_tokenizer(None, special=()), max_position_embeddings=256)
    lines = "".join(blocks("fine-tuning.md", "")).replace("\\\n", "")
    lines = lines if real else lines.replace(SMOLLM, str(tiny))
    shown, _, _, status, compared, _ = (run(*shlex.split(line)[2:]) for line in lines.splitlines())
    assert "train: 180 rows" in shown and "validation: 20 rows" in shown
    assert re.search(r"assistant\n\u27e6It is \w\.<\|im_end\|>\u27e7", shown)
    assert "finished" in status and metrics("runs/fast")[-1]["epoch"] == 2
    assert (
        re.search(r"learning_rate +0.0005 +0.003\n\n", compared)
        and "eval_validation loss" in compared
    )
    assert pathlib.Path("plots/compare.png").read_bytes().startswith(b"\x89PNG")
    assert "num_epochs" in pathlib.Path("tuned/README.md").read_text()
    script = [sys.executable, "-c", blocks("fine-tuning.md")[0]]
    said = subprocess.check_output(script, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert said == "It is p." if real else said


@pytest.mark.extended
def test_post_training():
    """On a tiny model in place of the published one."""
    pairs, base = pair_rows(20, chat=True), write_model(max_position_embeddings=256)
    write_lines("pairs.jsonl", pairs)
    write_lines("chats.jsonl", [{"messages": x["prompt"] + x["chosen"]} for x in pairs])
    write_lines("questions.jsonl", [{"messages": x["prompt"]} for x in pairs])
    write_example("post-training.md")
    text = blocks("post-training.md", "")[0].replace("\\\n", "")
    for line in text.replace(f"{SMOLLM}-Instruct", str(base)).splitlines():
        run(*shlex.split(line)[2:])
    [held_out] = metrics("runs/grpo", "eval_test_validation")
    assert held_out["reward"] == held_out["reward/format"] + held_out["reward/length"]
    assert max(row["logprob_gap"] for row in metrics("runs/grpo")) < 0.05

    pathlib.Path("orpo.py").write_text(example := blocks("post-training.md")[1])
    assert len(example.splitlines()) <= 30
    flags = (
        "--module=orpo.py",
        "--model=ORPO",
        f"--fdl.pretrained={base}",
        "--fdl.train_files=pairs.jsonl",
    )
    assert "FAILED" not in run(*flags, "--mode=verify", devices=4)
    run(*flags, "--fdl.num_epochs=10", "--fdl.learning_rate=0.01")
    assert metrics("runs/orpo.ORPO")[-1]["preference_accuracy"] > 0.8
