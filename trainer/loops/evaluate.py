"""Scores one evaluation set."""

import collections
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..core import files
from ..core.errors import UserError
from ..core.protocols import Batch, Dataset, Record, means
from ..data.text.rollout_prompts import RolloutPrompts
from ..job import reference
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights
from .evaluate_rewards import RewardEvaluation

_SHOWN_EXAMPLES = 16


class Evaluation(Pass):
    """The metrics of one set of weights on one evaluation set."""

    kind, output_name = "eval", "eval_out"

    def __init__(self, session: Session, launch: Launch, dataset: Dataset) -> None:
        reference.require_beginning(session)
        content = dataset.prepare(session.runtime)
        reference.store_scores(session, [dataset])
        companions = session.companions.fingerprints()
        super().__init__(
            session, launch, dataset, [content, *companions] if companions else content
        )
        self._data = dataset

    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

        variables = weights.variables | {"frozen": (weights.reference, weights.companions)}

        def outputs() -> Iterator[Batch]:
            for metrics, per_row, _ in self.forward(
                self._data, self.session.task.evaluate, variables, check_stop
            ):
                for name, pair in metrics.items():
                    totals[name] += pair
                yield per_row

        stream = outputs()
        further, records = self._data.report(stream)
        collections.deque(stream, maxlen=0)
        if not totals["loss"].any():
            raise UserError(f"The dataset {self.dataset} has nothing to score.")

        records = iter(records)
        shown = list(itertools.islice(records, _SHOWN_EXAMPLES))
        for tag, image in self._data.pictures(shown).items():
            self.summaries.image(tag, image, weights.step)
        records = itertools.chain(shown, records)
        shard, shards = jax.process_index(), jax.process_count()
        own = itertools.islice(records, shard, None, shards)
        first = list(itertools.islice(own, 1))
        if first:
            with files.atomic_writer(self.output_path(weights.step, shard)) as file:
                file.writelines(map(files.json_line, itertools.chain(first, own)))
        else:
            self.output_path(weights.step, shard).unlink(missing_ok=True)
        self.drop_other_shards(weights.step, range(shards))
        return means({name: (pair[0], pair[1]) for name, pair in totals.items()}) | further


def evaluation_sets(session: Session) -> list[Dataset]:
    if not session.datasets["eval"]:
        hint = " Add --fdl.eval_files=PATH." if "eval_files" in session.experiment.knobs() else ""
        raise UserError(f"{session.experiment.qualified_name()} has no evaluation set.{hint}")
    return session.datasets["eval"]


def evaluations(session: Session, launch: Launch) -> list[Pass]:
    return [
        RewardEvaluation(session, launch, data)
        if isinstance(data, RolloutPrompts)
        else Evaluation(session, launch, data)
        for data in evaluation_sets(session)
    ]
