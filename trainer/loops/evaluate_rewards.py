"""Scores one set of held-out prompts by the rewards of their answers."""

import itertools
from collections.abc import Callable

from ..core import console, files
from ..core.errors import UserError
from ..core.protocols import Record
from ..data.text.rollout_prompts import RolloutPrompts
from ..distributed import processes
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights
from .generators import decode_settings
from .sampler import Sampler, Tally, answer_line


class RewardEvaluation(Pass):
    """The reward of answers to held-out prompts. Every step draws the same random numbers."""

    kind, output_name = "eval", "eval_out"

    def __init__(self, session: Session, launch: Launch, prompts: RolloutPrompts) -> None:
        content = [prompts.prepare(session.runtime), session.companions.fingerprints()]
        super().__init__(session, launch, prompts, content)
        self._count = prompts.rows_per_epoch()
        self._sample = Sampler(session, prompts, decode_settings(session)[0].num_samples)

    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        tally, lines = Tally(), list[bytes]()
        with console.Progress(f"eval {self.dataset}", self._count, "prompt") as progress:
            for numbers in itertools.batched(
                range(self._count), self._sample.prompts_at_once, strict=False
            ):
                for group in self._sample(weights.params, numbers, numbers[0]):
                    tally.add(group)
                    lines += map(answer_line, group)
                progress.advance(len(numbers))
                check_stop()
        if "reward" not in (metrics := tally.result()):
            raise UserError(f"No reward applies to any row of the dataset {self.dataset}.")
        if processes.is_leader():
            with files.atomic_writer(self.output_path(weights.step, 0)) as file:
                file.writelines(lines)
        return metrics
