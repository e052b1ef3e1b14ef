"""What the scheduler knows of one sequence."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .batches import Source, Span
from .grammar import Grammar
from .settings import Sampling
from .windows import Windows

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
    grammar: Grammar | None = None
    caller: Any = None
    """Callers take turns; the sequences of one go in order."""
    source: Sequence[int] = ()
    """What an encoder-decoder's encoder reads. `tokens` are then the decoder's alone."""
    source_pages: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    slot: int | None = None
    prefilled: int | None = None
    """How many tokens are in its pages, for as long as it is being prefilled."""
    prefilled_at: int = 0
    """When it last had a turn at that."""
    copy_from: list[int] = dataclasses.field(default_factory=list)
    """A page that it holds meanwhile, to copy its partial last page from."""
    windows: Windows = dataclasses.field(default_factory=lambda: Windows({}))
    page_keys: list[bytes] = dataclasses.field(default_factory=list)
    """Of the tokens with which it was admitted."""
    new_pages: int = 0
    """How many pages of those no other sequence had."""
    thresholds_passed: int = 0
    """How many of the engine's `length_thresholds` lay below its length then."""

    @property
    def room_to_start(self) -> int:
        """The tokens that need a place in its pages before its first step."""
        return len(self.tokens) - (not self.sampling.max_new_tokens)

    @property
    def room_to_advance(self) -> int:
        """The same for one more token of its prefill, which may be the last."""
        return min((self.prefilled or 0) + 2, self.room_to_start)

    @property
    def must_score(self) -> bool:
        """Whether log-probabilities of its prompt are still to come, which no cached page holds."""
        scored = self.prompt_logprobs
        return self.sampling.prompt_logprobs and (
            scored is None or len(scored) < self.prompt_length - 1
        )

    def span(self, start: int, end: int) -> Span:
        """For a prefill."""
        return Span(
            self.tokens[start:end],
            start,
            self.pages,
            targets=self.tokens[start + 1 : end + 1] if self.must_score else None,
            image=self.image,
            top_count=self.sampling.top_logprobs,
            window_pages=self.windows.tables(),
            total=len(self.tokens),
            source=Source(self.source, self.source_pages),
        )

    def next_spans(self, draft_tokens: Sequence[int]) -> list[Span]:
        """For a decoding step: one for its last token, and one for each draft token."""
        return [
            Span(
                (token,),
                position,
                self.pages,
                self.slot or 0,
                allowed=self.grammar.allowed() if self.grammar else None,
                window_pages=self.windows.tables(),
                source=Source(self.source, self.source_pages),
            )
            for position, token in enumerate([self.tokens[-1], *draft_tokens], len(self.tokens) - 1)
        ]

    def draft(self, count: int) -> list[int]:
        """What followed its last tokens when they occurred before."""
        text = "".join(map(chr, self.tokens))  # String search is fast, and ids fit in code points.
        for length in _LOOK_UP_LENGTHS:
            at = text.rfind(text[-length:], 0, len(text) - 1)
            if at >= 0:
                return self.tokens[at + length : at + length + count]
        return []
