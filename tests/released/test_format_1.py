"""Jobs that the released code wrote, on Python 3.11, open whole. See write_jobs.py."""

import os
import pathlib
import shutil
import tarfile

import pytest
import transformers
from meshloop.configs import hf, lm
from support import checkpoint_path, losses, metrics, records

import meshloop
from meshloop import UserError

TEXT = {"train_files": "train.txt", "eval_files": "test.txt"}
MESH = {"fsdp": 2, "tensor": 2}


@pytest.fixture(autouse=True)
def _jobs(_in_own_folder):
    with tarfile.open(pathlib.Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall()


def take_results(job):
    """The stored results of step 6, which are then removed."""
    found = metrics(job, "eval_test_validation")[-1], records(job, "decoder", 6)
    for folder in ("eval_out", "decoder_out"):
        shutil.rmtree(f"{job}/{folder}")
    return found


OTHER_KINDS = ("experts", "averaged", "frozen", "adafactor")


@pytest.mark.parametrize(
    "job",
    ["bytes", "tuned", *(pytest.param(job, marks=pytest.mark.extended) for job in OTHER_KINDS)],
)
def test_a_job_evaluates_decodes_and_resumes(job):
    model = hf.Finetune if job == "tuned" else lm.Quickstart
    (scores, texts), curve = take_results(job), losses(job)
    experiment = model(**TEXT, mesh=MESH)
    assert meshloop.evaluate(experiment, job)["validation"][-1] == pytest.approx(scores, rel=1e-4)
    meshloop.decode(experiment, job, once=True)
    assert records(job, "decoder", 6) == texts
    shutil.rmtree(checkpoint_path(job, 6))
    assert meshloop.train_and_evaluate(experiment, job)["step"] == 6
    assert losses(job) == pytest.approx(curve, abs=2e-4)


@pytest.mark.parametrize("job", ["project [v2]", "back\\slash"])
def test_a_job_that_orbax_left_unmerged_opens(job):
    scores, _ = take_results(job)
    found = meshloop.evaluate(lm.Quickstart(**TEXT, mesh=MESH), job, restore_checkpoint_step=6)
    assert found["validation"] == [pytest.approx(scores, rel=1e-4)]
    assert len(meshloop.verify(None, job)) == 2


def test_an_export_splits_text_as_the_job_did():
    text = pathlib.Path("test.txt").read_text()
    meshloop.export(hf.Finetune, "tuned", output_dir="out")
    ids = transformers.AutoTokenizer.from_pretrained("out").encode(text)
    assert len(ids) - 1 == metrics("tuned", "eval_test_validation")[-1]["weight"]
    assert ids != transformers.AutoTokenizer.from_pretrained("tokenizer").encode(text)


def test_a_job_on_another_pythons_text_stays_finished_or_is_told_how_to_go_on(capsys):
    assert meshloop.train_and_evaluate(lm.Quickstart, "pydoc") == {"step": 6}
    told = capsys.readouterr().err
    assert "already finished" in told and "may differ from what the job saw" in told
    shutil.rmtree(checkpoint_path("pydoc", 6))
    with pytest.raises(UserError, match=r"(?s)another version of Python.*--allow_config_change"):
        meshloop.train_and_evaluate(lm.Quickstart, "pydoc")
    meshloop.train_and_evaluate(lm.Quickstart(mesh=MESH), "pydoc", allow_config_change=True)
    assert os.path.isdir(checkpoint_path("pydoc", 6))
