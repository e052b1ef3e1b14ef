"""A run that exits with 0 has lost nothing."""

import concurrent.futures
import os
import pathlib
import shutil
import threading

import pytest
from meshloop.trainer.checkpoints import format, store
from meshloop.trainer.core import console, files
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.loops.decode import Decoding
from support import (
    Tiny,
    checkpoint_path,
    finish,
    losses,
    metrics,
    records,
    start,
    steps,
    write_lines,
)

import meshloop
from meshloop import UserError

SHARDED = {"fsdp": 2, "tensor": 2}
FEW_KEPT = {"save_max_to_keep": 1, "save_keep_interval_duration": None}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its best step is 2, since no later one has a lower weight."""
    folder = tmp_path_factory.mktemp("trained")
    data = write_lines(folder / "a.jsonl", [{"text": "the tide"}])
    knobs = {"save_best": True, "best_metric": "weight", "eval_interval_steps": 2}
    meshloop.train_and_evaluate(Tiny(num_train_steps=4, eval_files=data, **knobs), folder / "job")
    return folder / "job"


@pytest.fixture
def job(trained):
    return shutil.copytree(trained, pathlib.Path("job"))


@pytest.mark.parametrize("name", ["project [v2]", "back\\slash *?"])
def test_a_job_works_in_a_folder_of_any_name(name, job):
    job = job.rename(name)
    meshloop.train_and_evaluate(Tiny(num_train_steps=6, **FEW_KEPT), job, restore_checkpoint_step=2)
    assert steps(job) == [2, 6] and len(losses(job)) == 6
    assert len(meshloop.verify(None, job)) == 2
    assert os.listdir() == [name]
    os.rename(name, "plain")
    assert (checkpoint_path("plain", 6) / "state/manifest.ocdbt").exists()


def test_a_step_that_does_not_open_is_not_saved(job, monkeypatch):
    check = store.check_opens

    def lose_the_index(state, arrays):
        (state / "manifest.ocdbt").unlink()
        check(state, arrays)

    monkeypatch.setattr(store, "check_opens", lose_the_index)
    with pytest.raises(RunError, match=r"Saving step 6 failed.*cannot be found"):
        meshloop.train_and_evaluate(Tiny(num_train_steps=6), job)
    assert steps(job) == [2, 4]


def test_verify_opens_each_checkpoint(job):
    folder = files.resolve(checkpoint_path(job, 4))
    (folder / "state/manifest.ocdbt").write_bytes(b"never valid")
    manifest = format.read_manifest(folder)
    manifest.checksums = format.checksums(folder, manifest.checksums)
    format.write_manifest(folder, manifest)
    with pytest.raises(RunError, match="failed: checkpoint 4"):
        meshloop.verify(None, job)


@pytest.mark.parametrize("same", [True, False])
def test_two_runs_on_one_output_take_turns(job, same, monkeypatch):
    compute, say, second_waits, computed = Decoding.compute, console.say, threading.Event(), []

    def decode(count):
        experiment = Tiny(prompts=["a"] * count, mesh=SHARDED)
        return meshloop.decode(experiment, job, once=True)

    def compute_beside_a_rival(self, *arguments):
        computed.append(pool.submit(decode, 9 if same else 3))
        assert second_waits.wait(120)
        return compute(self, *arguments)

    monkeypatch.setattr(console, "say", lambda t: second_waits.set() if "Waiting" in t else say(t))
    monkeypatch.setattr(Decoding, "compute", compute_beside_a_rival)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = decode(9)
    [second] = computed
    assert second.result() == first if same else "just written" in str(second.exception())
    assert [row["id"] for row in records(job, "decoder", 2)] == list(range(9))


def test_another_jobs_results_never_replace_this_ones(job, trained):
    own = metrics(job, "eval_test_validation")
    data = write_lines("b.jsonl", [{"text": "abc"}])
    meshloop.evaluate(Tiny(eval_files=data), job, restore_checkpoint_dir=trained)
    assert metrics(job, "eval_test_validation") == own
    [apart] = job.glob("others/*")
    assert [row["weight"] for row in metrics(apart, "eval_test_validation")] == [2, 2]


def test_modes_that_take_one_step_take_the_best_and_say_so(job, capsys):
    assert meshloop.InferenceRunner(Tiny, job).step == 2
    assert "Using the best step, 2" in capsys.readouterr().err
    assert meshloop.InferenceRunner(Tiny, job, restore_checkpoint_step="latest").step == 4
    assert meshloop.infer(Tiny, job)["validation"][0]["step"] == 2
    meshloop.export(Tiny, job, output_dir="out")
    assert "Exported step 2" in capsys.readouterr().err
    for asked, found in ((None, [2, 4]), ("best", [2]), ("latest", [4])):
        rows = meshloop.evaluate(Tiny, job, restore_checkpoint_step=asked)["validation"]
        assert [row["step"] for row in rows] == found
    with pytest.raises(UserError, match="restore_checkpoint_step must be"):
        meshloop.evaluate(Tiny, job, restore_checkpoint_step="newest")
    shutil.rmtree(checkpoint_path(job, 2))
    with pytest.raises(UserError, match="no best step"):
        meshloop.evaluate(Tiny, job, restore_checkpoint_step="best")


def test_going_back_again_with_other_knobs_trains_again(job):
    def go_back(rate):
        return meshloop.train_and_evaluate(Tiny(learning_rate=rate), job, restore_checkpoint_step=2)

    first = go_back(0.1)
    assert "loss" not in go_back(0.1)
    assert go_back(0.2)["learning_rate"] == pytest.approx(2 * first["learning_rate"])


def test_pruning_a_linked_step_removes_the_link_alone(job):
    checkpoint_path(job, 4).rename("elsewhere")
    (job / "checkpoints/checkpoint_00000004").symlink_to("../../elsewhere")
    meshloop.train_and_evaluate(Tiny(num_train_steps=6, **FEW_KEPT), job)
    assert sorted(os.listdir(job / "checkpoints")) == [f"checkpoint_0000000{n}" for n in (2, 6)]
    assert os.path.exists("elsewhere/manifest.json")


def test_a_signal_during_export_leaves_nothing(job):
    pathlib.Path("stop.py").write_text(
        "import os, time\nfrom meshloop.trainer.hub import export\n"
        "export.write_json = lambda *_: (os.kill(os.getpid(), 15), time.sleep(60))"
    )
    flags = "--module=stop.py", "--mode=export", "--model=Tiny", "--job_log_dir=job"
    finish(start(*flags, "--output_dir=place/out"), status=75)
    assert not os.listdir("place")
