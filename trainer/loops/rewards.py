"""Rewards for generated answers: the experiment's own methods, and a reward model."""

import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..config.build import build
from ..core.errors import RunError, UserError
from ..core.protocols import Record
from ..data.text.groups import Group, row_length
from ..data.text.pairs import RewardPairs
from ..job.companions import REWARD_MODEL
from ..job.scoring import GroupScorer
from ..job.session import Session

MODEL = "model"
_LEAST_ROW = 512


class RolloutFailed(RunError):
    """A row could not be answered or rewarded. The weights are as the last step left them."""


class Reward(NamedTuple):
    """One part of an answer's reward."""

    function: Callable[[Record, str], Any] | None
    """From the row and the answer's text. None stands for the reward model."""
    weight: float = 1.0


def called(
    name: str, function: Callable[[Record, str], Any], prompt: Record, text: str
) -> float | None:
    """`prompt` is a record of `RolloutPrompts`."""
    try:
        value = function(prompt["row"] | {"id": prompt["id"]}, text)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"raised {error!r:.200} at {frame.filename}, line {frame.lineno}"
        raise failure(f"The reward '{name}' {reason},", prompt) from error
    return checked(name, value, prompt)


def checked(name: str, value: Any, prompt: Record) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
        raise failure(
            f"The reward '{name}' gave {value!r:.80}, not a finite number or None,", prompt
        )
    return float(value)


def failure(what: str, prompt: Record) -> RolloutFailed:
    return RolloutFailed(f"{what} for the row with id {prompt['id']!r:.80} ({prompt['where']}).")


def total(parts: Mapping[str, float | None], rewards: Mapping[str, Reward]) -> float | None:
    """The weighted sum of those that apply, if any does."""
    terms = [rewards[name].weight * value for name, value in parts.items() if value is not None]
    return sum(terms) if terms else None


class RewardModel:
    """Scores answers with a companion, in that one's own tokenizer and chat template."""

    def __init__(self, session: Session, answers_at_once: int) -> None:
        self._session = companion = session.companions.sessions[REWARD_MODEL]
        self._params = session.companions.weights(REWARD_MODEL)
        pairs = companion.experiment.text_dataset("rewards", "eval_files")
        pairs.batch_size, pairs.shares_prompts = answers_at_once, False
        self._pairs: RewardPairs = build(pairs)
        self._scorer = GroupScorer(companion, self._pairs, _first_score)

    def __call__(self, answers: Sequence[tuple[Record, str]]) -> list[float | None]:
        """Every process must call it, with the same prompts and texts."""
        groups, context = [], self._session.task.model.config.architecture.context
        for number, (prompt, text) in enumerate(answers):
            try:
                groups.append(Group(number, [self._pairs.answered(prompt["row"], text)]))
            except UserError as error:
                raise failure(f"reward_model: {error} It failed", prompt) from None
            if len(groups[-1].sequences[0].ids) - 1 > context:
                raise failure(f"reward_model has a context of {context} tokens, too few", prompt)
        longest = max(len(group.sequences[0].ids) - 1 for group in groups)
        length = row_length(longest, _LEAST_ROW, context)
        own = groups[self._scorer.rows.start : self._scorer.rows.stop]
        scores = self._scorer(self._params, self._pairs.row_format(length).pack(own))
        return [checked(MODEL, float(scores[n]), prompt) for n, (prompt, _) in enumerate(answers)]


def _first_score(model: Any, batch: Any) -> Any:
    return model.scores(batch)[:, :, 0, 0]
