import json
import pathlib
import shutil

import pytest
from meshloop.trainer.checkpoints import format
from meshloop.trainer.core import files
from meshloop.trainer.core.errors import RunError
from support import (
    Tiny,
    arrays,
    assert_same_state,
    checkpoint_path,
    losses,
    metrics,
    steps,
    write_lines,
)

import meshloop
from meshloop import UserError, train_and_evaluate


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Six steps over several epochs of ten examples, with dropout."""
    folder = tmp_path_factory.mktemp("unbroken")
    rows = [{"prompt": f"{n} squared:", "completion": f" {n * n}"} for n in range(10)]
    data = write_lines(folder / "squares.jsonl", rows)
    train_and_evaluate(Tiny(train_files=data, eval_files=data, dropout=0.1), folder / "job")
    return folder / "job"


@pytest.fixture
def job(unbroken):
    return shutil.copytree(unbroken, pathlib.Path("a job"))


def test_a_finished_run_says_so(job, capsys):
    assert train_and_evaluate(Tiny, job)["step"] == 6
    assert "already finished" in capsys.readouterr().err
    assert len(metrics(job)) == 6


@pytest.mark.parametrize("mesh", [None, {"fsdp": 2, "tensor": 2}])
def test_another_backend_continues_the_same_curve(unbroken, mesh):
    train_and_evaluate(
        Tiny(mesh=mesh), "other", restore_checkpoint_dir=checkpoint_path(unbroken, 2)
    )
    assert losses("other") == pytest.approx(losses(unbroken)[2:], abs=1e-5)
    ours, theirs = (
        meshloop.evaluate(Tiny, "scores", restore_checkpoint_dir=folder, restore_checkpoint_step=6)
        for folder in ("other", unbroken)
    )
    assert ours["validation"][0]["loss"] == pytest.approx(theirs["validation"][0]["loss"], abs=1e-5)


def test_going_back_moves_later_steps_aside_once(job, unbroken):
    train_and_evaluate(Tiny, job, restore_checkpoint_step=2)
    assert steps(job, "superseded") == [4, 6]
    assert losses(job) == losses(unbroken)
    assert_same_state(arrays(job, 6), arrays(unbroken, 6))
    saved = checkpoint_path(job, 6).joinpath("manifest.json").read_text()
    train_and_evaluate(Tiny, job, restore_checkpoint_step=2)
    assert checkpoint_path(job, 6).joinpath("manifest.json").read_text() == saved


def largest_file(folder):
    return max(
        (path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(largest_file(folder / "state")),
        lambda folder: flip_a_bit(folder / "manifest.json"),
        lambda folder: (folder / "assets.json").write_text(""),
        lambda folder: largest_file(folder / "state").unlink(),
    ],
)
def test_a_damaged_step_is_never_used_or_deleted(job, unbroken, damage):
    damage(checkpoint_path(job, 6))
    with pytest.raises(RunError, match="damaged"):
        meshloop.evaluate(Tiny, job, restore_checkpoint_step=6)
    with pytest.raises(RunError, match=r"damaged steps \[6\]"):
        meshloop.evaluate(Tiny, job)
    train_and_evaluate(Tiny, job)
    assert steps(job, "damaged") == [6]
    assert_same_state(arrays(job, 6), arrays(unbroken, 6))


@pytest.mark.parametrize(
    ("knob", "value", "before"),
    [
        ("num_layers", 2, "1"),
        ("num_heads", 2, "4"),
        ("seed", 5, "1234"),
        ("train_files", "pydoc:train", "squares"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(job, knob, value, before):
    with pytest.raises(
        UserError,
        match=rf"(?s){knob} was .*{before}.* now '?{value}.*--job_log_dir.*--allow_config_change",
    ):
        train_and_evaluate(Tiny(num_train_steps=8, **{knob: value}), job)
    assert steps(job) == [2, 4, 6]


def test_training_data_is_compared_by_content(job, unbroken):
    shutil.copy(unbroken.parent / "squares.jsonl", "moved.jsonl")
    train_and_evaluate(Tiny(train_files="moved.jsonl", num_train_steps=7), job)
    write_lines("moved.jsonl", [{"text": "something else"}])
    with pytest.raises(UserError, match="content of train_files has changed"):
        train_and_evaluate(Tiny(num_train_steps=8), job)


def test_changes_that_are_meant_are_printed(job, capsys):
    changed = Tiny(num_train_steps=7, seed=5, optimizer="sgd")
    train_and_evaluate(changed, job, allow_config_change=True)
    told = capsys.readouterr().err
    assert "seed was 1234 and is now 5" in told and "afresh" in told
    assert steps(job) == [2, 4, 6, 7]


def test_a_checkpoint_opens_after_the_defaults_have_changed(job, monkeypatch):
    expected = meshloop.evaluate(Tiny, job)
    shutil.rmtree(job / "summaries")
    for knob, value in {
        "num_layers": 3,
        "model_dim": 64,
        "tokenizer": "char",
        "seq_len": 8,
    }.items():
        monkeypatch.setattr(Tiny, knob, value)
    assert meshloop.evaluate(Tiny, job) == expected
    with pytest.raises(UserError, match=r"num_heads is 4 .* cannot be 2"):
        meshloop.evaluate(Tiny(num_heads=2), job)


@pytest.mark.extended
def test_expired_checkpoints_can_be_moved_instead_of_deleted(job):
    knobs = {"save_max_to_keep": 2, "save_keep_interval_duration": None}
    train_and_evaluate(Tiny(num_train_steps=8, **knobs), job, checkpoint_todelete_subdir="old")
    assert (steps(job), steps(job, "old")) == ([6, 8], [2, 4])
    train_and_evaluate(Tiny(num_train_steps=10), job)
    assert sorted(path.name for path in (job / "checkpoints").iterdir()) == [
        "checkpoint_00000008",
        "checkpoint_00000010",
        "old",
    ]


def test_a_newer_format_is_refused(job):
    path = checkpoint_path(job, 6) / "manifest.json"
    content = json.loads(path.read_text()) | {"format_version": format.FORMAT_VERSION + 1}
    del content["checksum"]
    path.write_text(json.dumps(content | {"checksum": files.digest(content)}))
    with pytest.raises(UserError, match="Upgrade meshloop"):
        train_and_evaluate(Tiny, job)
