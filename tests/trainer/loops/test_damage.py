"""Damage, a full disk or a rival never turns into a wrong result or a traceback."""

import asyncio
import errno
import logging
import os
import pathlib
import shutil
import sys

import pytest
import safetensors.numpy
import tensorstore
from meshloop.trainer.checkpoints import store
from meshloop.trainer.checkpoints.reader import Checkpoint
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.core import files
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.job.writer import ResumableWriter
from support import Tiny, checkpoint_path, metrics, read_lines, run, write_lines

import meshloop
from meshloop import UserError

EVALUATIONS = "eval_test_validation"


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    data = write_lines(tmp_path_factory.mktemp("data") / "a.jsonl", [{"text": "the tide"}])
    return Tiny(num_train_steps=4, eval_interval_steps=2, eval_files=data)


@pytest.fixture(scope="module")
def trained(experiment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    meshloop.train_and_evaluate(experiment, folder)
    meshloop.evaluate(experiment, folder)
    return folder


@pytest.fixture
def job(trained):
    return shutil.copytree(trained, pathlib.Path("job").absolute())


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    "name, old, new",
    [
        (f"summaries/{EVALUATIONS}/metrics.jsonl", '"loss": ', '"loss":1'),
        (f"summaries/{EVALUATIONS}/metrics.jsonl", '"loss": ', '"loss"; '),
        (f"summaries/{EVALUATIONS}/metrics.jsonl", '"step": 2', '"step": 3'),
        (f"summaries/{EVALUATIONS}/metrics.jsonl", '"step"', '"stap"'),
        ("status/eval_validation/2.json", '"outputs"', '"outputr"'),
    ],
)
def test_a_damaged_result_is_computed_again(experiment, job, name, old, new):
    before = metrics(job, EVALUATIONS)
    replace(job / name, old, new)
    assert meshloop.evaluate(experiment, job)["validation"] == before == metrics(job, EVALUATIONS)


def test_a_draft_keeps_only_the_rows_before_its_damage():
    target, rows = files.resolve("out.jsonl"), [{"n": n} for n in range(4)]
    draft = ResumableWriter(target, "stamp", make_runtime(), afresh=False)
    draft.append(*rows)
    replace(draft.path, "2", "3")
    with pytest.raises(RunError, match="is damaged"):
        draft.publish()
    draft = ResumableWriter(target, "stamp", make_runtime(), afresh=False)
    assert draft.rows == 2
    draft.append(*rows[2:])
    draft.publish()
    assert read_lines(target) == rows and os.listdir() == ["out.jsonl"]


def test_a_checkpoint_that_changes_after_it_was_verified_is_not_used(experiment, job, monkeypatch):
    restore = Checkpoint.restore

    def damage_and_restore(self, *arguments):
        path = max(job.glob("checkpoints/*4/state/ocdbt.*/d/*"), key=os.path.getsize)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        return restore(self, *arguments)

    monkeypatch.setattr(Checkpoint, "restore", damage_and_restore)
    with pytest.raises(RunError, match="changed while it was being read"):
        meshloop.export(experiment, job, output_dir="out")


def test_status_is_true_when_its_files_are_damaged(job):
    (job / "status/training.json").unlink()
    assert meshloop.status(job)["state"] == "finished"
    shutil.rmtree(checkpoint_path(job, 4))
    assert meshloop.status(job)["state"] == "stopped"
    replace(job / "status/trainer.json", '"ended": true', '"endee": true')
    replace(job / "status/trainer.json", '"time"', '"tima"')
    assert meshloop.status(job)["state"] == "stopped"


@pytest.mark.extended
def test_a_sweep_survives_a_full_disk_and_damage(experiment, monkeypatch):
    def sweep(*rates):
        return meshloop.sweep(experiment, "job", space={"learning_rate": rates})

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (first,) = sweep(0.01)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(store, "check_opens", fill_the_disk)
        sweep(0.01, 0.02)
    replace(pathlib.Path("job/sweep.json"), "0.01", "0.03")
    trials = sweep(0.02, 0.01)
    assert len(trials) == 2 and first in trials
    for path in pathlib.Path("job").rglob("sweep.json"):
        path.unlink()
    with pytest.raises(UserError, match="knobs of the trials beside it are unknown"):
        sweep(0.02, 0.01)


def test_export_tells_of_a_full_disk_in_a_line(experiment, job, monkeypatch):
    save = safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda x, *_, **__: save(x, "none/file"))
    with pytest.raises(RunError, match="Cannot write"):
        meshloop.export(experiment, job, output_dir="place/out")
    assert not os.listdir("place")


def test_the_draft_of_a_killed_export_goes_and_that_of_a_live_one_stays(tmp_path):
    (dead := tmp_path / ".out.0123abcd.tmp").mkdir()
    (dead / "weights").touch()
    with pytest.raises(OSError, match="not empty"), files.atomic_folder(tmp_path / "out") as slow:
        (slow / "slow").touch()
        with files.atomic_folder(tmp_path / "out") as fast:
            (fast / "fast").touch()
        assert (slow / "slow").exists()
    assert os.listdir() == ["out"] and os.listdir("out") == ["fast"]


def test_a_write_that_outlives_its_save_is_not_reported(monkeypatch):
    def finish_late():
        promise, future = tensorstore.Promise.new()
        loop = asyncio.new_event_loop()

        async def start():
            next(future.__await__())

        loop.run_until_complete(start())
        loop.close()
        promise.set_result(None)

    reports = []
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    monkeypatch.setattr(logging.getLogger("absl"), "filters", [])
    finish_late()
    assert len(reports) == 1
    store.hide_tracebacks.__wrapped__()
    finish_late()
    assert len(reports) == 1


@pytest.mark.extended
def test_a_failed_save_prints_no_traceback():
    pathlib.Path("limit.py").write_text(
        "import resource, meshloop, support\n"
        "class Limit(meshloop.Hook):\n"
        "    def after_step(self, *_):\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
        "support.Tiny.hooks = lambda self: [Limit()]"
    )
    flags = "--module=limit.py", "--model=Tiny", "--fdl.trackers=[]"
    output = run(*flags, "--runtime.compile_cache=false", "--runtime.cpu_kernels=false", status=1)
    assert "Saving step 2 failed" in output and "Traceback" not in output
