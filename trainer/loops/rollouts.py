"""Batches that the model generates itself, and its reward on held-out prompts."""

import collections
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np

from ..backends.feed import Fed, Placer
from ..core import console, files
from ..core.arithmetic import round_up
from ..core.errors import UserError
from ..core.protocols import Record, Tree, means
from ..data.text import conversation
from ..data.text.groups import Group
from ..data.text.rollout_prompts import RolloutPrompts
from ..distributed import processes
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights
from . import rewards
from .generators import decode_settings, make_generator

_OF_A_PROMPT = ("prompt", "messages", *conversation.FIELDS)


class Sampler:
    """Answers a dataset's prompts, and rewards the answers. Every process gets all of them."""

    def __init__(self, session: Session, prompts: RolloutPrompts, count: int) -> None:
        """`count` is the number of answers to each prompt."""
        self._session, self._prompts, self._count = session, prompts, count
        self._rewards: dict[str, rewards.Reward] = session.experiment.rewards()  # type: ignore[attr-defined]
        self.prompts_at_once = prompts.batch_size
        settings = decode_settings(session)[1]
        if not prompts.is_training:
            self.prompts_at_once = max(prompts.batch_size, settings.decode_slots // count)
        answers = self.prompts_at_once * count
        has_model = any(reward.function is None for reward in self._rewards.values())
        self._reward_model = rewards.RewardModel(session, answers) if has_model else None
        most = session.task.model.config.architecture.context
        self._engine = {
            "decode_slots": min(settings.decode_slots, answers),
            "decode_context": min(round_up(prompts.longest, 64), max(most, prompts.longest)),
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
        """With a new engine, so that no page outlives the weights that filled it, and the update
        has its memory. The compiled programs are kept."""
        generator = make_generator(self._session, params, **self._engine)
        generator.date = getattr(generator.tokenizer, "date", None)
        settings = {"num_samples": self._count, "logprobs": True, "logprobs_as_sampled": True}
        rows = (
            (
                seed,
                {name: x for name, x in prompt["row"].items() if name in _OF_A_PROMPT} | settings,
            )
            for seed, prompt in prompts
        )
        results = [result.get("samples", [result]) for result in generator.run(rows)]
        for scheduler in generator.schedulers:
            scheduler.free()
        return results

    def _rewarded(self, prompt: Record, answers: list[Record]) -> list[Record]:
        row = prompt["row"]
        for error in (answer["error"] for answer in answers if "error" in answer):
            raise rewards.failure(f"{error} Generation failed", prompt)
        return [
            {"id": prompt["id"], "prompt": row.get("messages", row.get("prompt"))}
            | {name: answer[name] for name in ("text", "tokens", "logprobs", "finish_reason")}
            | {
                "rewards": {
                    name: rewards.called(name, function, prompt, answer["text"])
                    for name, (function, _) in self._rewards.items()
                    if function
                }
            }
            for answer in answers
        ]


class Rollouts:
    """Makes each step's batch from the weights that the step starts with."""

    def __init__(self, session: Session, prompts: RolloutPrompts) -> None:
        self._session, self._prompts = session, prompts
        self._objective: Any = session.task.objective
        _require_plain_sampling(session)
        self._sample = Sampler(session, prompts, prompts.group_size)
        self.answers: list[Record] = []
        """Those of the latest batch."""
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
        self.metrics = _Tally().add(self.answers).result()
        self.metrics["groups_without_signal"] = float((~advantages.any(1)).mean())

        if self._prompts.skips_truncated:
            lengths *= table(lambda x: x["finish_reason"] != "length")
        weights = self._objective.token_weights(lengths, self._prompts.max_new_tokens) * (
            lengths > 0
        )
        # An answer with no advantage adds nothing but its count, unless it has a KL term.
        is_kept = (weights > 0) & ((advantages != 0) | self._objective.uses_reference)
        is_kept[0, 0] |= not is_kept.any()
        weights *= table(lambda x: len(x["tokens"]))[is_kept].sum()  # The step divides by this.
        return [
            Group(
                number,
                [
                    self._prompts.answered(
                        number,
                        group[n]["tokens"],
                        advantages=advantages[index, n],
                        loss_weights=weights[index, n],
                        sampled_logprobs=group[n]["logprobs"],
                    )
                    for n in np.flatnonzero(is_kept[index])
                ],
            )
            for index, (number, group) in enumerate(zip(numbers, groups, strict=True))
        ]


class RewardEvaluation(Pass):
    """The reward of answers to held-out prompts. Every step draws the same random numbers."""

    kind, output_name = "eval", "eval_out"

    def __init__(self, session: Session, launch: Launch, prompts: RolloutPrompts) -> None:
        content = [prompts.prepare(session.runtime), session.companion_fingerprints()]
        super().__init__(session, launch, prompts, content)
        self._count = prompts.rows_per_epoch()
        self._sample = Sampler(session, prompts, decode_settings(session)[0].num_samples)

    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        tally, lines = _Tally(), list[bytes]()
        with console.Progress(f"eval {self.dataset}", self._count, "prompt") as progress:
            for numbers in itertools.batched(
                range(self._count), self._sample.prompts_at_once, strict=False
            ):
                for group in self._sample(weights.params, numbers, numbers[0]):
                    tally.add(group)
                    lines += (files.json_line(for_people(answer)) for answer in group)
                progress.advance(len(numbers))
                check_stop()
        if "reward" not in (metrics := tally.result()):
            raise UserError(f"No reward applies to any row of the dataset {self.dataset}.")
        if processes.is_leader():
            with files.atomic_writer(self.output_path(weights.step, 0)) as file:
                file.writelines(lines)
        return metrics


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


def for_people(answer: Record) -> Record:
    return {name: x for name, x in answer.items() if name not in ("tokens", "logprobs")}


class _Tally:
    """Means over answers. Each reward's is over those that it applies to."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

    def add(self, answers: list[Record]) -> _Tally:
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
