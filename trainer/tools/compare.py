"""The `compare` mode: how jobs differ in their knobs, their results and their curves."""

import json
import os
from collections.abc import Sequence
from typing import Any

from ..core import console, files
from ..core.errors import UserError
from ..job import history
from . import plots

Record = dict[str, Any]
_MAX_JOBS, _MAX_POINTS = len(plots.MARKS), 2000
_PLOTTED = ("reward", "loss", "exact_match")
"""A curve shows the first of these that it has. GRPO's loss says nothing of its progress."""


def compare(names: Sequence[str], output_dir: str | None, as_json: bool) -> Record:
    paths = list(dict.fromkeys(map(history.existing_job, names)))
    if not 2 <= len(paths) <= _MAX_JOBS:
        raise UserError(
            f"--jobs takes from 2 to {_MAX_JOBS} different job folders, as in --jobs=runs/a,runs/b."
        )
    shared = (
        os.path.commonpath([str(path.parent) for path in paths])
        if len(set(map(files.is_remote, paths))) == 1
        else ""
    )
    jobs = {str(path).removeprefix(f"{shared}/"): path for path in paths}
    knobs, finals, curves = dict[str, Record](), dict[str, Record](), dict[str, plots.Curves]()
    for name, path in jobs.items():
        manifest = history.newest_manifest(path)
        knobs[name] = {"model": manifest.experiment, **manifest.knobs} if manifest else {}
        finals[name] = {}
        for part, folder in history.summary_folders(path).items():
            rows = history.read_rows(folder)
            last = rows[-1] if rows else {}
            finals[name] |= {f"{part} {key}": x for key, x in last.items() if "/" not in key}
            metric = next((each for each in _PLOTTED if each in last), "loss")
            points = [(row["step"], row[metric]) for row in rows if row.get(metric) is not None]
            if points:
                kept = points[::-1][:: 1 + len(points) // _MAX_POINTS][::-1]
                curves.setdefault(f"{part} {metric}", {})[name] = kept
    known = [own for own in knobs.values() if own]  # A job has none until its first checkpoint.
    differing = {
        key: row
        for key, row in _by_key(knobs).items()
        if any(own.get(key) != known[0].get(key) for own in known)
    }
    facts: Record = {"jobs": list(jobs), "knobs": differing, "metrics": _by_key(finals)}
    facts["image"] = None
    if output_dir and curves:
        image = files.resolve(output_dir) / "compare.png"
        with files.atomic_writer(image) as file:
            plots.write_image(file, curves, list(jobs))
        facts["image"] = str(image)
    if as_json:
        console.result(json.dumps(facts))
        return facts
    console.result(_table("Knob", differing, jobs) if differing else "No knob differs.")
    console.result("\n" + _table("Last value", _by_key(finals), jobs))
    for title, own in curves.items():
        console.result(f"\n{title}\n{plots.as_text(own, list(jobs))}")
    if facts["image"]:
        console.say(f"Wrote {facts['image']}")
    return facts


def _by_key(by_job: dict[str, Record]) -> dict[str, Record]:
    keys = dict.fromkeys(key for row in by_job.values() for key in row)
    return {key: {job: row.get(key) for job, row in by_job.items()} for key in keys}


def _table(heading: str, rows: dict[str, Record], jobs: Any) -> str:
    cells = [[key, *("-" if x is None else x for x in row.values())] for key, row in rows.items()]
    return console.table([[heading, *jobs], *cells])
