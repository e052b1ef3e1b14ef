"""Continuous batching: which sequence gets a slot and pages, step by step. It holds no tensor."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from ..core.errors import UserError
from .batches import Span
from .engine import Engine
from .guides import Guide
from .pages import PagePool, page_keys
from .settings import Sampling

_LOOK_UP_LENGTHS = (3, 2)


@dataclasses.dataclass(eq=False)
class Generation:
    """One sequence on its way through the engine."""

    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    key: Sequence[int] = (0, 0)
    owner: Any = None
    image: Any = None
    guide: Guide | None = None
    finish_reason: str | None = None
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    slot: int | None = None


@dataclasses.dataclass
class Statistics:
    steps: int = 0
    prefilled: int = 0
    reused: int = 0
    preemptions: int = 0
    guesses_accepted: int = 0
    held_room: int = 0
    """Token places in the running sequences' pages, summed over steps."""
    held_tokens: int = 0


class Scheduler:
    """First come, first served. When pages run out the newest sequence yields, so the oldest
    always advances, and every sequence becomes the oldest in time."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.state = engine, engine.init_decode_state()
        self.pool = PagePool(engine.num_pages, engine.first_pages)
        self.waiting: collections.deque[Generation] = collections.deque()
        self.running: list[Generation] = []
        self.statistics = Statistics()
        self._free_slots = list(reversed(range(engine.num_slots)))
        self._under_way: tuple[list[tuple[Generation, list[int]]], Any] = ([], None)
        self._only_scored: list[Generation] = []

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def check(self, prompt_length: int, max_new_tokens: int) -> None:
        """Refuses a request that could never finish."""
        engine = self.engine
        if not prompt_length:
            raise UserError("The prompt is empty: it has 0 tokens, and decoding needs at least 1.")
        if prompt_length + bool(max_new_tokens) > engine.context:
            raise UserError(
                f"The prompt has {prompt_length} tokens, "
                f"which leaves no room in the context of {engine.context}."
            )
        pages = self._pages_for(min(prompt_length + max_new_tokens, engine.context) - 1)
        if pages > engine.num_pages:
            raise UserError(
                f"{prompt_length} prompt tokens and {max_new_tokens} new ones need {pages} pages "
                f"of {engine.page_size} tokens, but the pool has {engine.num_pages} (num_pages)."
            )

    def submit(self, generation: Generation, urgent: bool = False) -> None:
        """`urgent` is for the next part of work that was already running."""
        self.check(generation.prompt_length, generation.sampling.max_new_tokens)
        (self.waiting.appendleft if urgent else self.waiting.append)(generation)

    def cancel(self, generation: Generation) -> None:
        if generation.slot is not None:
            self._retire(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def free(self) -> None:
        """Gives the devices' memory back. Only `check` works after this."""
        self.state = self.engine.params = None  # type: ignore[assignment]

    def dispatch(self) -> None:
        """Starts a step. Other engines' steps may be started before `collect` waits for it."""
        self._make_room()
        self._admit()
        # Sequences of like length stand together, because attention reads them together.
        batch = [
            (item, self._guess(item)) for item in sorted(self.running, key=lambda g: len(g.tokens))
        ]
        spans = [
            Span(
                (token,),
                len(item.tokens) - 1 + ahead,
                item.pages,
                item.slot or 0,
                allowed=item.guide.allowed() if item.guide else None,
            )
            for item, guesses in batch
            for ahead, token in enumerate([item.tokens[-1], *guesses])
        ]
        if spans:
            self.state, sampled = self.engine.generate(self.state, spans)
            self._under_way = batch, sampled
            self.statistics.steps += 1
            self.statistics.held_tokens += sum(len(item.tokens) for item in self.running)
            self.statistics.held_room += (
                sum(len(item.pages) for item in self.running) * self.engine.page_size
            )

    def collect(self) -> list[Generation]:
        """Waits for the step, and returns the sequences that advanced or finished."""
        (batch, sampled), self._under_way = self._under_way, ([], None)
        advanced, self._only_scored = self._only_scored, []
        rows = list(zip(*(array.tolist() for array in sampled), strict=True)) if batch else []
        at = 0
        for item, guesses in batch:
            own, at = rows[at : at + 1 + len(guesses)], at + 1 + len(guesses)
            if item.slot is None:
                continue
            # A guess stands only if it is the very token sampled, so guessing changes no output.
            for guess, row in zip([*guesses, None], own, strict=True):
                self._append(item, *row)
                if item.finish_reason or item.tokens[-1] != guess:
                    break
                self.statistics.guesses_accepted += 1
            if item.finish_reason:
                self._retire(item)
            else:
                self._trim(item, len(item.tokens))
            advanced.append(item)
        return advanced

    def _append(self, item: Generation, token: int, logprob: float, *top: list[Any]) -> None:
        item.tokens.append(token)
        item.logprobs.append(logprob)
        if item.sampling.top_logprobs:
            item.top_logprobs.append(_top_pairs(item.sampling, *top))
        is_complete = item.guide and item.guide.advance(token)
        if is_complete or token in (item.sampling.eos_ids or ()):
            item.finish_reason = "stop"
        elif len(item.tokens) >= self._length_limit(item):
            item.finish_reason = "length"

    def _make_room(self) -> None:
        for item in list(self.running):
            while item.slot is not None and len(item.pages) < self._pages_for(len(item.tokens)):
                if self.pool.available:
                    item.pages.append(self.pool.take())
                else:
                    self.waiting.appendleft(self.running[-1])
                    self._retire(self.running[-1])
                    self.statistics.preemptions += 1

    def _admit(self) -> None:
        admitted, spans, copies = [], [], []
        while self.waiting and self._free_slots:
            item = self.waiting[0]
            span, copy = self._give_pages(item)
            if span is None:
                break
            item.slot = self._free_slots.pop()
            self.running.append(self.waiting.popleft())
            admitted.append(item)
            spans.append(span)
            copies += copy
        if not admitted:
            return
        self.state, scored = self.engine.prefill(self.state, spans)
        if copies:
            self.state = self.engine.copy_pages(self.state, copies)
            self.pool.drop([source for source, _ in copies])
        for item, span, rows in zip(admitted, spans, scored, strict=True):
            if span.targets is not None:
                item.prompt_logprobs = [row[1] for row in rows]
                item.prompt_top_logprobs = [_top_pairs(item.sampling, *row[2:]) for row in rows]
            if item.sampling.max_new_tokens:
                request = item.sampling, item.key, item.tokens, item.prompt_length
                self.state = self.engine.insert(self.state, item.slot or 0, *request)
            else:
                item.finish_reason = "length"
                self._retire(item)
                self._only_scored.append(item)

    def _give_pages(self, item: Generation) -> tuple[Span | None, list[tuple[int, int]]]:
        """Returns what is left to prefill, or None if the pool lacks room, and pages to copy."""
        size, known = self.engine.page_size, item.tokens[:-1]
        keys = self._keys(item)
        must_score = item.sampling.prompt_logprobs and item.prompt_logprobs is None
        found = [] if must_score else self.pool.look_up(keys)
        self.pool.hold(found)
        # A partial page will be written to, so it is copied, not shared.
        shared, partial = found[: len(known) // size], found[len(known) // size :]
        needed = self._pages_for(len(known) + bool(item.sampling.max_new_tokens)) - len(shared)
        if needed > self.pool.available:
            self.pool.drop(partial)
            partial = []
        # Some room stays free for the running sequences, or the newcomer would yield at once.
        if needed + -(-len(self.running) // 2) > self.pool.available:
            self.pool.drop(shared + partial)
            return None, []
        item.pages = shared + [self.pool.take() for _ in range(needed)]
        self.pool.remember(keys, item.pages)
        start = len(known) if partial else len(shared) * size
        self.statistics.reused += start
        self.statistics.prefilled += len(known) - start
        targets = item.tokens[1:] if must_score else None
        span = Span(
            known[start:],
            start,
            item.pages,
            targets=targets,
            image=item.image,
            top_count=item.sampling.top_logprobs,
        )
        return span, [(source, item.pages[len(shared)]) for source in partial]

    def _guess(self, item: Generation) -> list[int]:
        """What followed the sequence's last tokens when they occurred before, as pages allow."""
        tokens = item.tokens
        count = min(
            self.engine.settings.speculative_tokens, self._length_limit(item) - len(tokens) - 1
        )
        guesses = _look_up(tokens, count) if count > 0 and not item.guide else []
        while len(item.pages) < self._pages_for(len(tokens) + len(guesses)) and self.pool.available:
            item.pages.append(self.pool.take())
        return guesses[: len(item.pages) * self.engine.page_size - len(tokens)]

    def _retire(self, item: Generation) -> None:
        assert item.slot is not None
        self.pool.remember(self._keys(item), item.pages)
        self._trim(item, 0)
        self.state = self.engine.release(self.state, item.slot)
        self._free_slots.append(item.slot)
        self.running.remove(item)
        item.slot = None

    def _trim(self, item: Generation, length: int) -> None:
        keep = self._pages_for(length)
        self.pool.drop(item.pages[keep:])
        del item.pages[keep:]

    def _keys(self, item: Generation) -> list[bytes]:
        """The last token has not been through the model, so it is in no page."""
        if not self.engine.settings.prefix_cache:
            return []
        pixels = b"" if item.image is None else item.image.tobytes()
        return page_keys(item.tokens[:-1], self.engine.page_size, pixels)

    def _length_limit(self, item: Generation) -> int:
        return min(item.prompt_length + item.sampling.max_new_tokens, self.engine.context)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.engine.page_size)


def _top_pairs(sampling: Sampling, tokens: Any, logprobs: Any) -> list[tuple[int, float]]:
    pairs = (
        (tokens[rank], logprobs[rank]) for rank in range(min(sampling.top_logprobs, len(tokens)))
    )
    return [pair for pair in pairs if pair[1] > -1e30]


def _look_up(tokens: list[int], count: int) -> list[int]:
    text = "".join(map(chr, tokens))  # String search runs at C speed, and ids fit in code points.
    for length in _LOOK_UP_LENGTHS:
        at = text.rfind(text[-length:], 0, len(text) - 1)
        if at >= 0:
            return tokens[at + length : at + length + count]
    return []
