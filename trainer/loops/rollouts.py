"""Training batches that the model generates itself."""

import itertools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from ..backends.feed import Fed, Placer
from ..core.errors import UserError
from ..core.protocols import Record, Tree
from ..data.text.groups import Group, Tokens
from ..data.text.rollout_prompts import RolloutPrompts
from ..job.session import Session
from .generators import decode_settings
from .sampler import Sampler, Tally


class Rollouts:
    """Makes each step's batch from the weights that the step starts with."""

    def __init__(self, session: Session, prompts: RolloutPrompts) -> None:
        self._session, self._prompts = session, prompts
        self._objective: Any = session.task.objective
        _require_plain_sampling(session)
        self._sample = Sampler(session, prompts, prompts.group_size)
        self.answers: list[Record] = []
        """The answers of the latest batch."""
        self.metrics: Record = {}

    def feed(
        self, params: Callable[[], Tree], step: int, start: int, stop: int | None
    ) -> tuple[Generator[Fed], int]:
        """As `Session.feed`. `step` is the last one done."""
        microbatches = self._session.microbatches(self._prompts)
        placer = Placer(self._prompts, self._session.backend, microbatches)

        def batches() -> Generator[Fed]:
            for next_step, numbers in enumerate(self._prompts.numbers(start, stop), step + 1):
                groups = self._sample(params(), numbers.tolist(), next_step << 32)
                own = self._to_train_on(numbers.tolist(), groups)
                yield placer.place(self._prompts.pack_answers(own, placer.rows))

        return batches(), microbatches

    def _to_train_on(self, numbers: list[int], groups: list[list[Record]]) -> list[Group]:
        def table(value: Callable[[Record], Any]) -> np.ndarray:
            return np.array([list(map(value, group)) for group in groups], float)

        totals, lengths = table(lambda x: x["reward"]), table(lambda x: len(x["tokens"]))
        advantages = self._objective.advantages(totals)
        self.answers = list(itertools.chain.from_iterable(groups))
        for answer, advantage in zip(self.answers, advantages.flat, strict=True):
            answer["advantage"] = float(advantage)
        self.metrics = Tally().add(self.answers).result()
        self.metrics["groups_without_signal"] = float((~advantages.any(1)).mean())

        if self._prompts.skips_truncated:
            lengths *= table(lambda x: x["finish_reason"] != "length")
        weights = self._objective.token_weights(lengths, self._prompts.max_new_tokens)
        weights = weights * (lengths > 0)
        # An answer with no advantage has no gradient, unless there is a KL term.
        is_kept = (weights > 0) & ((advantages != 0) | self._objective.uses_reference)
        is_kept[0, 0] |= not is_kept.any()  # A batch cannot be empty.
        weights *= table(lambda x: len(x["tokens"]))[is_kept].sum()  # The step divides by this.

        def sequence(prompt: int, answer: int) -> Tokens:
            return self._prompts.answered(
                numbers[prompt],
                groups[prompt][answer]["tokens"],
                advantages=advantages[prompt, answer],
                loss_weights=weights[prompt, answer],
                sampled_logprobs=groups[prompt][answer]["logprobs"],
            )

        return [
            Group(number, [sequence(prompt, n) for n in np.flatnonzero(is_kept[prompt]).tolist()])
            for prompt, number in enumerate(numbers)
        ]


def _require_plain_sampling(session: Session) -> None:
    """The update can score tokens under a temperature and cut-offs, but under nothing else."""
    sampling = decode_settings(session)[0]
    if not sampling.temperature or sampling.top_k == 1:
        raise UserError(
            "Rollouts need a temperature above 0 and no top_k=1, or all answers are alike."
        )
    if session.task.model.config.dropout:
        raise UserError(
            "Rollouts need dropout=0, or the update would score them with another model."
        )
    penalties = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    sampling.require_defaults(
        "Training on rollouts", (*penalties, "min_new_tokens", "json_schema", "num_beams")
    )
