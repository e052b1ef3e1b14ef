"""Samples answers to prompts from the current weights, with their rewards."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..core import files
from ..core.arithmetic import round_up
from ..core.errors import UserError
from ..core.protocols import Record, Tree, means
from ..data.text import conversation
from ..data.text.rollout_prompts import RolloutPrompts
from ..distributed import processes
from ..job.session import Session
from . import rewards
from .generators import decode_settings, make_generator
from .reward_model import RewardModel

_PROMPT_FIELDS = ("prompt", "messages", *conversation.FIELDS)


class Sampler:
    """Answers a dataset's prompts, and rewards the answers. Every process gets all of them."""

    def __init__(self, session: Session, prompts: RolloutPrompts, count: int) -> None:
        """`count` is the number of answers to each prompt."""
        self._session, self._prompts, self._count = session, prompts, count
        self._rewards: dict[str, rewards.Reward] = session.experiment.rewards()  # type: ignore[attr-defined]
        self.prompts_at_once = prompts.batch_size
        settings = decode_settings(session)[1]
        if getattr(session.experiment, "num_fewshot", 0):
            raise UserError(
                "num_fewshot has no effect on rollouts. Put the examples into the prompts, for "
                "example with row_template."
            )
        if not prompts.is_training:
            self.prompts_at_once = max(prompts.batch_size, settings.decode_slots // count)
        answers = self.prompts_at_once * count
        has_model = any(reward.function is None for reward in self._rewards.values())
        self._reward_model = RewardModel(session, answers) if has_model else None
        model_context = session.task.model.config.architecture.context
        self._engine: dict[str, Any] = {
            "decode_slots": min(settings.decode_slots, answers),
            "decode_context": _context_for(prompts, settings.decode_context, model_context),
        }

    def __call__(self, params: Tree, numbers: Sequence[int], first_seed: int) -> list[list[Record]]:
        """For each prompt, a record of each answer. `first_seed` is for the first prompt."""
        prompts = [self._prompts.record(number) for number in numbers]
        team, teams = self._session.backend.teams()
        own = range(teams.index(team), len(prompts), len(teams))
        try:
            answers = self._generate(params, [(first_seed + n, prompts[n]) for n in own])
            is_first = team == jax.process_index()  # A team's processes have the same answers.
            share: Any = [
                self._rewarded(prompts[n], x) for n, x in zip(own, answers, strict=True) if is_first
            ]
        except rewards.RolloutFailed as error:
            if jax.process_count() == 1:
                raise
            share = str(error)
        shares = processes.exchange("main", share)
        if failure := next((share for share in shares if isinstance(share, str)), None):
            raise rewards.RolloutFailed(failure)
        groups = [shares[teams[n % len(teams)]][n // len(teams)] for n in range(len(prompts))]
        flat = [(prompt, x) for prompt, group in zip(prompts, groups, strict=True) for x in group]
        if self._reward_model:
            scores = self._reward_model([(prompt, answer["text"]) for prompt, answer in flat])
            for (_, answer), score in zip(flat, scores, strict=True):
                answer["rewards"][rewards.MODEL] = score
        for _, answer in flat:
            answer["reward"] = rewards.total(answer["rewards"], self._rewards)
        return groups

    def _generate(self, params: Tree, prompts: list[tuple[int, Record]]) -> list[list[Record]]:
        """Each call makes a new engine, so that no cached page outlives its weights and the update
        gets the memory back. The compiled programs are kept."""
        generator = make_generator(self._session, params, **self._engine)
        generator.date = getattr(generator.tokenizer, "date", None)
        settings = {"num_samples": self._count, "logprobs": True, "logprobs_as_sampled": True}

        def request_of(row: Record) -> Record:
            return {name: x for name, x in row.items() if name in _PROMPT_FIELDS} | settings

        rows = ((seed, request_of(prompt["row"])) for seed, prompt in prompts)
        results = [result.get("samples", [result]) for result in generator.run(rows)]
        for scheduler in generator.schedulers:
            scheduler.free()
        return results

    def _rewarded(self, prompt: Record, answers: list[Record]) -> list[Record]:
        row = prompt["row"]
        for error in (answer["error"] for answer in answers if "error" in answer):
            raise rewards.failure(f"{error} Generation failed", prompt)
        functions = {name: function for name, (function, _) in self._rewards.items() if function}
        return [
            {"id": prompt["id"], "prompt": row.get("messages", row.get("prompt"))}
            | {name: answer[name] for name in ("text", "tokens", "logprobs", "finish_reason")}
            | {
                "rewards": {
                    n: rewards.call(n, f, prompt, answer["text"]) for n, f in functions.items()
                }
            }
            for answer in answers
        ]


def _context_for(prompts: RolloutPrompts, asked: int | None, model_context: int) -> int:
    """By default, just enough for the longest prompt and a whole answer."""
    needed = prompts.longest
    if asked and asked < needed:
        raise UserError(
            f"decode_context={asked} would cut answers short: the longest prompt of the dataset "
            f"{prompts.name} and max_new_tokens need {needed}. Raise it, or lower seq_len to "
            "leave long prompts out."
        )
    return asked or min(round_up(needed, 64), max(model_context, needed))


def answer_line(answer: Record) -> bytes:
    """An answer's line in an output file, without the values for each token."""
    return files.json_line({n: x for n, x in answer.items() if n not in ("tokens", "logprobs")})


class Tally:
    """Means over answers. Each reward is averaged over the answers that it applies to."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

    def add(self, answers: list[Record]) -> Tally:
        for answer in answers:
            values = {"reward": answer["reward"]}
            values |= {f"reward/{name}": value for name, value in answer["rewards"].items()}
            values["answer_length"] = len(answer["tokens"])
            values["truncated"] = answer["finish_reason"] == "length"
            for name, value in values.items():
                if value is not None:
                    self._sums[name] += value, 1
        return self

    def result(self) -> Record:
        return means({name: (pair[0], pair[1]) for name, pair in self._sums.items()})
