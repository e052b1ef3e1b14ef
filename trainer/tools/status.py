"""The `status` mode."""

import datetime
import json
import socket
import time
from typing import Any

import psutil
from etils import epath

from ..checkpoints import format
from ..core import console, files
from ..job import history

Record = dict[str, Any]
_SILENCE_SECONDS = 60


def status(name: epath.PathLike, as_json: bool) -> Record:
    job = history.existing_job(name)
    manifest, folders = history.newest_manifest(job), history.summary_folders(job)
    mark = files.read_checked_json(job / "status/training.json")
    beat = files.read_checked_json(job / "status/trainer.json")
    last = {name: row for name, folder in folders.items() if (row := history.last_row(folder))}
    state, reason = _state(mark, beat, manifest)
    reached = [manifest.step if manifest else 0, last.get("train", {}).get("step", 0)]
    progress = beat if state == "running" else {}
    facts = {
        "state": state,
        "reason": reason,
        "model": beat.get("model") or (manifest and manifest.experiment),
        "step": progress.get("step", max(reached)),
        "num_train_steps": beat.get("num_train_steps")
        or (manifest and manifest.knobs.get("num_train_steps")),
        "seconds_left": progress.get("seconds_left"),
        "checkpoints": format.list_steps(job / "checkpoints"),
        "last": last,
        "best": _best(folders, manifest.knobs if manifest else {}),
    }
    console.result(json.dumps(facts) if as_json else _in_words(facts))
    return facts


def _state(mark: Record, beat: Record, manifest: format.Manifest | None) -> tuple[str, str | None]:
    is_heard = beat and not beat.get("ended") and time.time() - beat["time"] < _SILENCE_SECONDS
    if is_heard and (beat["host"] != socket.gethostname() or _is_alive(beat["pid"])):
        return "running", None
    if "failure" in mark:
        return "failed", mark["failure"]
    # A job that only evaluates has no mark. Nor has a copy of checkpoints, or a damaged job.
    is_at_the_end = manifest and manifest.step >= manifest.knobs.get("num_train_steps", 0)
    if mark.get("finished", is_at_the_end if manifest else not beat):
        return "finished", None
    if beat.get("ended") is False:
        return "failed", "The trainer ended without saving; it may have been killed."
    return "stopped", None


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _best(folders: dict[str, epath.Path], knobs: Record) -> Record:
    """Each evaluation set's row with the best `best_metric`."""
    metric, choose = (
        knobs.get("best_metric", "loss"),
        max if knobs.get("best_mode") == "max" else min,
    )
    scored = {
        name: [row for row in history.read_rows(folder) if row.get(metric) is not None]
        for name, folder in folders.items()
        if name.startswith("eval_")
    }
    return {
        name: choose(rows, key=lambda row: row[metric]) for name, rows in scored.items() if rows
    }


def _in_words(facts: Record) -> str:
    total, seconds, steps = facts["num_train_steps"], facts["seconds_left"], facts["checkpoints"]
    lines = [f"{facts['model'] or 'The job'}: {facts['state']} at step {facts['step']:,}"]
    lines[0] += f" of {total:,}" if total else ""
    lines[0] += "" if seconds is None else f", {datetime.timedelta(seconds=round(seconds))} left"
    lines += filter(None, [facts["reason"]])
    lines.append(
        f"Checkpoints: {'..., ' * (len(steps) > 20)}{', '.join(map(str, steps[-20:])) or 'none'}"
    )
    for kind in ("last", "best"):
        for name, row in facts[kind].items():
            shown = {
                key: x
                for key, x in row.items()
                if key != "step" and x is not None and "/" not in key
            }
            lines.append(
                f"{kind.title()} {name}, step {row['step']:,}:  {console.format_metrics(shown)}"
            )
    return "\n".join(lines)
