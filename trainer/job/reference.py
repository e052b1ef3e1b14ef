"""An objective's reference model, which has the job's initial weights.

Usually the training state keeps the initial values of the trained weights, and shares the frozen
ones. If all weights are trained, that is a second model. So where the examples are fixed, as in
DPO, each is scored once instead, and checkpoints carry the scores.
"""

import base64
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..checkpoints.format import Damaged
from ..checkpoints.reader import Checkpoint
from ..core import console, files, trees
from ..core.errors import UserError
from ..core.protocols import Tree
from ..data.text.group_dataset import GroupDataset
from .checksum import require_unchanged
from .restore import first_weights
from .scoring import GroupScorer
from .session import REFERENCE, Session


def record_source(session: Session, checkpoint: Checkpoint | None, warm: Checkpoint | None) -> None:
    """Records where the reference's weights come from, unless the job resumes from a checkpoint
    that the same objective trained."""
    objective, assets = session.task.objective, session.experiment.assets.values
    if objective and session.continues_its_objective:
        return
    assets.pop(REFERENCE, None)
    if objective:
        sources = {"checkpoint": checkpoint, "warm_start": warm}
        paths = {name: source and str(source.path) for name, source in sources.items()}
        assets[REFERENCE] = {"objective": type(objective).__name__, **paths}
        if checkpoint and objective.uses_reference:
            console.say(f"The reference is the model in {checkpoint.path}.")


def require_beginning(session: Session) -> None:
    objective = session.task.objective
    is_foreign = session.experiment.assets.is_restored and not session.continues_its_objective
    if objective and objective.uses_reference and is_foreign:
        raise UserError(
            f"This checkpoint was not trained by {session.experiment.qualified_name()}'s "
            "objective, so it has no reference to be compared with."
        )


def store_scores(
    session: Session, datasets: Sequence[Any], start: int = 0, stop: int | None = None
) -> None:
    """Gives each prepared dataset the reference's scores; a training set gets those of the
    positions from `start` to `stop`. Scores that a checkpoint holds are not computed again."""
    if not session.task.has_stored_reference:
        return
    record, params = session.experiment.assets.values.setdefault(REFERENCE, {}), None
    for data in datasets:
        key = files.digest([table.facts["tokens_digest"] for table in data.tables])
        if stored := record.get("scores", {}).get(key):
            data.reference.flat = np.frombuffer(base64.b64decode(stored), "<f4")
        if batches := _batches_to_score(data, *((start, stop) if data.is_training else (0, None))):
            params = params or _starting_weights(session, record)
            _score(session, data, batches, params)
            encoded = base64.b64encode(data.reference.astype("<f4").tobytes()).decode()
            record["scores"] = record.get("scores", {}) | {key: encoded}


def _batches_to_score(data: GroupDataset, start: int, stop: int | None) -> list[np.ndarray]:
    """They are packed as training will pack them, so that the first step rounds alike."""
    is_missing, batches = np.isnan(data.reference).any(1), []
    missing = is_missing.sum()
    for numbers in data.numbers(start, stop) if missing else ():
        if new := len(set(numbers[is_missing[numbers]].tolist())):
            batches.append(numbers)
            is_missing[numbers], missing = False, missing - new
        if not missing:
            break
    return batches


def _score(session: Session, data: GroupDataset, batches: list[np.ndarray], params: Tree) -> None:
    assert session.task.objective
    started = time.monotonic()
    scorer = GroupScorer(session, data, session.task.objective.reference_values)
    with console.Progress(f"reference for {data.name}", len(batches), "batch") as progress:
        for numbers in batches:
            for number, values in scorer(params, data.pack(numbers, scorer.rows)).items():
                if np.isnan(data.reference[number]).any():
                    data.reference[number] = values
            progress.advance()
    console.say(f"Scored the reference in {time.monotonic() - started:.1f} s.")


def _starting_weights(session: Session, record: dict[str, Any]) -> Tree:
    try:
        checkpoint, warm = (
            Checkpoint(files.resolve(record[name])) if record.get(name) else None
            for name in ("checkpoint", "warm_start")
        )
    except Damaged as damage:
        raise UserError(
            f"New pairs have to be scored by the model that this job began from. {damage}"
        ) from None
    if checkpoint:
        wanted = {"params": session.layout}
        params = trees.fill(wanted, checkpoint.restore(trees.flatten(wanted)))["params"]
    else:
        params = session.complete(first_weights(session, warm))
    require_unchanged(record, "checksum", params, "the model that this job began from")
    return params
