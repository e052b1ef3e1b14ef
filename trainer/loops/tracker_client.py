"""A script that reads JSON lines and hands them to a tracker: first the run, then rows of metrics,
and last its outcome. It imports nothing of meshloop."""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def to_wandb(run: Message, rows: Iterator[Message]) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    client = wandb.init(
        id=run["id"],
        resume="allow",
        dir=os.environ.get("WANDB_DIR", run["folder"]),
        project=os.environ.get("WANDB_PROJECT", "meshloop"),
        name=os.environ.get("WANDB_NAME", run["name"]),
    )
    client.config.update(run["knobs"], allow_val_change=True)
    # wandb's own step must only rise, but a resumed job repeats some steps.
    client.define_metric("*", step_metric="step")
    for row in rows:
        if "outcome" in row:
            return client.finish(int(row["outcome"] == "failed"))
        client.log(row)
    client.finish(1)


def to_mlflow(run: Message, rows: Iterator[Message]) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow
    from mlflow.entities import Metric, Param

    client = mlflow.MlflowClient()
    experiment = mlflow.set_experiment(
        os.environ.get("MLFLOW_EXPERIMENT_NAME", "meshloop")
    ).experiment_id
    found = client.search_runs([experiment], f"tags.meshloop_job = '{run['id']}'")
    own = (
        found[0]
        if found
        else client.create_run(experiment, tags={"meshloop_job": run["id"]}, run_name=run["name"])
    )
    run_id = own.info.run_id
    knobs = {name: str(value)[:6000] for name, value in run["knobs"].items()}
    client.update_run(run_id, "RUNNING")
    client.log_batch(
        run_id, params=[Param(n, x) for n, x in knobs.items() if n not in own.data.params]
    )
    for name, value in own.data.params.items():  # A parameter cannot change, but a tag can.
        if knobs.get(name, value) != value:
            client.set_tag(run_id, name, knobs[name])
    outcome = "failed"
    for row in rows:
        outcome = row.pop("outcome", outcome)
        step, now = row.pop("step", 0), int(time.time() * 1000)
        client.log_batch(
            run_id, [Metric(name, x, now, step) for name, x in row.items() if x is not None]
        )
    client.set_terminated(
        run_id, {"finished": "FINISHED", "stopped": "KILLED"}.get(outcome, "FAILED")
    )


if __name__ == "__main__":
    messages = map(json.loads, sys.stdin)
    {"wandb": to_wandb, "mlflow": to_mlflow}[sys.argv[1]](next(messages), messages)
