"""Scores generated answers with a frozen reward model."""

from collections.abc import Sequence
from typing import Any

from ..config.build import build
from ..core.errors import UserError
from ..core.protocols import Record
from ..data.text.groups import Group, row_length
from ..data.text.pairs import RewardPairs
from ..job.companions import REWARD_MODEL
from ..job.scoring import GroupScorer
from ..job.session import Session
from .rewards import MODEL, checked, failure

_MIN_ROW_LENGTH = 512


class RewardModel:
    """It encodes the answers with its own tokenizer and chat template, not the policy's."""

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
        length = row_length(longest, _MIN_ROW_LENGTH, context)
        own = groups[self._scorer.rows.start : self._scorer.rows.stop]
        scores = self._scorer(self._params, self._pairs.row_format(length).pack(own))
        return [checked(MODEL, float(scores[n]), prompt) for n, (prompt, _) in enumerate(answers)]


def _first_score(model: Any, batch: Any) -> Any:
    return model.scores(batch)[:, :, 0, 0]
