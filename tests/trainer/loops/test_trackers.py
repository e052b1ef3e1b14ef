"""Each tracker through its real client, offline or on a local store."""

import pathlib
import subprocess
import sys

import pytest
from meshloop.trainer.loops import trackers
from support import Tiny, losses

import meshloop


def train_twice(tracker):
    meshloop.train_and_evaluate(
        Tiny(trackers=[tracker], num_train_steps=2), "job", runtime={"tracker_seconds": 200}
    )
    meshloop.train_and_evaluate(
        Tiny(num_train_steps=4), "job", eval_on_test=True, runtime={"tracker_seconds": 200}
    )
    assert not list(pathlib.Path("job").rglob("events.out.*"))


@pytest.mark.extended
def test_mlflow_gets_one_run_for_all_launches(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{pathlib.Path.cwd()}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    train_twice("mlflow")
    import mlflow

    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("meshloop").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(x.step, x.value) for x in history] == list(enumerate(losses("job"), 1))
    assert run.data.metrics["eval_validation/loss"] == losses("job", "eval_test_validation")[0]
    assert (run.info.status, run.data.params["seq_len"]) == ("FINISHED", "32")


@pytest.mark.extended
def test_wandb_gets_one_run_for_all_launches(monkeypatch):
    for name, value in {"MODE": "offline", "CONFIG_DIR": "wandb", "CACHE_DIR": "wandb"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    train_twice("wandb")
    logs = sorted(pathlib.Path("job/wandb").glob("offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    stored = b"".join(path.read_bytes() for path in logs)
    assert all(str(loss).encode() in stored for loss in losses("job"))


@pytest.mark.parametrize(
    ("program", "complaint"),
    [("raise SystemExit(1)", "has failed"), ("import time; time.sleep(600)", "did not take")],
)
def test_a_tracker_that_fails_or_hangs_does_not_stop_training(
    program, complaint, monkeypatch, capsys
):
    pathlib.Path("client.py").write_text(program)
    monkeypatch.setattr(trackers, "_CLIENT", "client.py")
    runtime = {"tracker_seconds": 0.5}
    assert (
        meshloop.train_and_evaluate(Tiny(trackers=["wandb"]), "job", runtime=runtime)["step"] == 6
    )
    assert capsys.readouterr().err.count(f"The tracker wandb {complaint}") == 1

    monkeypatch.setattr(subprocess, "Popen", None)  # Another job's checkpoint starts no tracker.
    meshloop.train_and_evaluate(Tiny(), "other", restore_checkpoint_dir="job")
    assert "wandb" not in sys.modules
