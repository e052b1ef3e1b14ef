"""A request for text, and the two ways of answering one: sampling and beam search."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.protocols import Record
from ..data.text.tokenizers import Tokenizer
from .generation import Generation
from .grammar import Grammar
from .scheduler import Scheduler
from .settings import MAX_TOP_LOGPROBS, Sampling
from .text_stream import TextStream


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt that is tokenized and checked, with its settings."""

    prompt: list[int]
    sampling: Sampling
    seed: tuple[int, ...]
    prompt_is_text: bool = True
    image: Any = None
    grammar: Grammar | None = None
    lead: str = ""
    """White space that a chat template puts before an answer, and that is no part of it."""
    finish: Callable[[Record], Record] = lambda record: record
    """Has the last word on each sample's record."""
    caller: Any = None
    markers: tuple[str, ...] = ()
    """The special tokens in these texts are spelt out, for a parser of the output."""
    source: Sequence[int] = ()
    """For an encoder-decoder, the tokens of the user's prompt. `prompt` is its start token."""


OnPiece = Callable[[int, Record], Any] | None
"""Gets a sample's number and a record of what is new. Only the last has a `finish_reason`."""


class Answer(abc.ABC):
    """Submits a request's sequences and follows them until `result` is set."""

    def __init__(
        self, request: Request, scheduler: Scheduler, tokenizer: Tokenizer, on_piece: OnPiece
    ) -> None:
        self.request, self._scheduler, self._tokenizer = request, scheduler, tokenizer
        self._on_piece = on_piece
        self.result: Record | None = None
        self._generations: list[Generation] = []

    @abc.abstractmethod
    def advance(self, generation: Generation) -> None: ...

    def cancel(self) -> None:
        for generation in self._generations:
            self._scheduler.cancel(generation)

    def _stream(self) -> TextStream:
        request = self.request
        stops = request.sampling.stop_strings
        return TextStream(
            self._tokenizer,
            request.prompt,
            stops,
            request.prompt_is_text,
            request.lead,
            request.markers,
        )

    def _record(
        self, text: str, tokens: list[int], reason: str | None, logprobs: list[float]
    ) -> Record:
        sampling = self.request.sampling
        if any(map(math.isnan, logprobs)):
            return refusal("The model's logits are not finite.")
        record: Record = {"text": text, "tokens": tokens, "finish_reason": reason}
        return record | ({"logprobs": logprobs} if sampling.logprobs else {})

    def _marked(self, record: Record) -> Record:
        is_short = len(record["tokens"]) < self.request.sampling.max_new_tokens
        is_full = is_short and record["finish_reason"] == "length"
        record = record | ({"context_full": True} if is_full else {})
        return record if "error" in record else self.request.finish(record)


class Samples(Answer):
    """Draws each sample as a sequence of its own."""

    def __init__(
        self, request: Request, scheduler: Scheduler, tokenizer: Tokenizer, on_piece: OnPiece
    ) -> None:
        super().__init__(request, scheduler, tokenizer, on_piece)
        self._texts: dict[Generation, tuple[TextStream, list[str]]] = {}
        self._records: dict[Generation, Record] = {}
        for number in range(request.sampling.num_samples):
            key = (
                np.random.SeedSequence(request.seed, spawn_key=[number]).generate_state(2).tolist()
            )
            generation = Generation(
                list(request.prompt),
                len(request.prompt),
                request.sampling,
                key,
                self,
                request.image,
                request.grammar.copy() if request.grammar else None,
                request.caller,
                request.source,
            )
            scheduler.submit(generation)
            self._generations.append(generation)
            self._texts[generation] = self._stream(), []

    def advance(self, generation: Generation) -> None:
        stream, pieces = self._texts[generation]
        start, reason, told = generation.prompt_length, generation.finish_reason, len(pieces)
        for token in generation.tokens[start + told :]:
            pieces.append("" if token in (generation.sampling.eos_ids or ()) else stream.add(token))
            if stream.stopped:
                self._scheduler.cancel(generation)
                reason = "stop"
                break
        rest = stream.flush() if reason else ""
        if self._on_piece:
            piece = self._part(generation, told, rest, reason)
            self._on_piece(self._generations.index(generation), piece)
        if not reason:
            return
        self._records[generation] = self._marked(self._part(generation, 0, rest, reason))
        if len(self._records) == len(self._generations):
            samples = [self._records[item] for item in self._generations]
            self.result = samples[0] | ({"samples": samples} if len(samples) > 1 else {})

    def _part(self, generation: Generation, first: int, rest: str, reason: str | None) -> Record:
        """The record of the tokens from `first` on."""
        if generation.grammar and generation.grammar.error:
            return refusal(generation.grammar.error)
        pieces, start = self._texts[generation][1], generation.prompt_length
        tokens = generation.tokens[start + first : start + len(pieces)]
        part = slice(first, len(pieces))
        record = self._record(
            "".join(pieces[part]) + rest, tokens, reason, generation.logprobs[part]
        )
        with_top, skipped = generation.sampling.top_logprobs, self._scheduler.engine.image_tokens
        if with_top:
            record["top_logprobs"] = generation.top_logprobs[part]
        if generation.prompt_logprobs is not None and not first:
            record["prompt_logprobs"] = [None, *generation.prompt_logprobs][skipped:]
            if with_top:
                record["prompt_top_logprobs"] = [None, *generation.prompt_top_logprobs][skipped:]
        return record


@dataclasses.dataclass(frozen=True)
class _Beam:
    tokens: list[int]
    logprobs: list[float]
    total: float = 0.0


class BeamSearch(Answer):
    """Each beam's step is an ordinary one-token request, and the prefix cache gives it its
    parent's pages. Scores and the stopping rule are Transformers' defaults."""

    def __init__(
        self, request: Request, scheduler: Scheduler, tokenizer: Tokenizer, on_piece: OnPiece
    ) -> None:
        super().__init__(request, scheduler, tokenizer, on_piece)
        self._limit = min(
            request.sampling.max_new_tokens, scheduler.engine.context - len(request.prompt)
        )
        self._finished: list[tuple[float, _Beam]] = []
        self._extend([_Beam([], [])])

    def advance(self, generation: Generation) -> None:
        self._pending -= 1
        if self._pending:
            return
        sampling = self.request.sampling
        width, endings = sampling.num_beams, sampling.eos_ids or ()
        options = [
            (beam.total + logprob, beam, token, logprob)
            for beam, item in zip(self._beams, self._generations, strict=True)
            for token, logprob in item.top_logprobs[0]
        ]
        if not options:
            self.result = refusal("The model's logits are not finite.")
            return
        length = len(self._beams[0].tokens) + 1
        discount, beams = length**sampling.length_penalty, []
        for rank, (total, parent, token, logprob) in enumerate(
            sorted(options, key=lambda o: -o[0])
        ):
            beam = _Beam([*parent.tokens, token], [*parent.logprobs, logprob], total)
            if token not in endings and length < self._limit:
                beams.append(beam)
            elif rank < width:
                self._finished.append((total / discount, beam))
            if len(beams) == width:
                break
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[:width]
        if beams and (
            len(self._finished) < width or beams[0].total / discount > self._finished[-1][0]
        ):
            self._extend(beams)
        else:
            self._finish(self._finished[0][1])

    def _extend(self, beams: list[_Beam]) -> None:
        sampling, length = self.request.sampling, len(beams[0].tokens)
        step = sampling.but(
            max_new_tokens=1,
            min_new_tokens=int(length < sampling.min_new_tokens),
            top_logprobs=min(sampling.num_beams + len(sampling.eos_ids or ()), MAX_TOP_LOGPROBS),
        )
        prompts = [self.request.prompt + beam.tokens for beam in beams]
        self._beams, self._pending = beams, len(beams)
        self._generations = [
            Generation(
                tokens,
                len(tokens),
                step,
                owner=self,
                image=self.request.image,
                caller=self.request.caller,
                source=self.request.source,
            )
            for tokens in prompts
        ]
        for generation in self._generations:
            self._scheduler.submit(generation, urgent=length > 0)

    def _finish(self, best: _Beam) -> None:
        ended = best.tokens[-1] in (self.request.sampling.eos_ids or ())
        stream = self._stream()
        text = "".join(map(stream.add, best.tokens[: -1 if ended else None]))
        reason = "stop" if ended else "length"
        self.result = self._marked(self._record(text, best.tokens, reason, best.logprobs))
        if self._on_piece:
            self._on_piece(0, self.result)


def refusal(reason: str) -> Record:
    return {"text": "", "tokens": [], "finish_reason": "error", "error": reason}
