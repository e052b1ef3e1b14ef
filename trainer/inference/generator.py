"""Text in, text out: streams rows through the engines and yields their results in order."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..config import values
from ..core.errors import UserError
from ..core.protocols import Record
from ..data.io.fields import Cell
from ..data.text.chat_template import template_of
from ..data.text.prompts import identity_of, is_chat, prompt_text, prompt_tokens
from ..data.text.tokenizers import Tokenizer
from ..data.vision.images import read_image
from .engine import Engine
from .grammar import grammar_for
from .requests import Answer, BeamSearch, OnPiece, Request, Samples, refusal
from .scheduler import ContextExceeded, Scheduler
from .settings import Sampling

ROW_SETTINGS = ("seed", *Sampling.knobs())
_MAX_RESULTS_HELD = 2**14
_LONGEST_TOKEN_CHARACTERS = 256


class TextGenerator:
    """Each engine has its own copy of the weights and takes requests as it has room."""

    def __init__(
        self,
        engines: Sequence[Engine],
        tokenizer: Tokenizer,
        sampling: Sampling,
        seed: int,
        process: Callable[[Record], Record] | None = None,
    ) -> None:
        """`process` changes each finished sample's record."""
        self.process = process
        self.schedulers = [Scheduler(engine) for engine in engines]
        self.tokenizer, self._sampling, self._seed = tokenizer, sampling, seed
        self.date: str | None = None
        """The day that a chat template takes for today; None is the real one."""

    def run(self, rows: Iterable[tuple[int, Record]]) -> Iterator[Record]:
        """`rows` pairs each row with its number, on which its randomness depends unless it has a
        `seed`. A row that is refused gives a result with an `error`; the others go on."""
        rows = iter(rows)
        ahead: collections.deque[Any] = collections.deque()
        try:
            while True:
                while (
                    len(ahead) < _MAX_RESULTS_HELD
                    and self._has_room()
                    and (row := next(rows, None))
                ):
                    try:
                        ahead.append(self.start(self.prepare(*row)))
                    except UserError as error:
                        ahead.append(refusal(str(error)))
                if not ahead:
                    return
                self.step()
                while ahead and (result := getattr(ahead[0], "result", ahead[0])):
                    ahead.popleft()
                    yield result
        finally:
            for answer in ahead:
                if isinstance(answer, Answer):
                    answer.cancel()

    def start(self, request: Request, on_piece: OnPiece = None) -> Answer:
        scheduler = min(self.schedulers, key=lambda scheduler: scheduler.load)
        sampling = request.sampling
        kind = BeamSearch if sampling.num_beams > 1 and sampling.max_new_tokens else Samples
        return kind(request, scheduler, self.tokenizer, on_piece)

    def prepare(self, number: int, row: Record) -> Request:
        """Tokenizes and checks a row. It changes nothing, so any thread may call it."""
        scheduler = self.schedulers[0]
        prompt, is_text = self._tokens(row, scheduler.engine)
        given = {name: row[name] for name in ROW_SETTINGS if row.get(name) is not None}
        settings = {name: v for name, v in given.items() if v or not isinstance(v, Cell)}
        sampling, seed = self._sampling.but(), (self._seed, 1, number)
        for name, value in settings.items():
            if name == "seed":
                read = values.parse if isinstance(value, Cell) else values.check
                seed = (read(name, value, values.Natural), 0, 0)
            elif isinstance(value, Cell):
                sampling.set_from_text(name, value)
            else:
                setattr(sampling, name, value)
        if "default_stop" in row and sampling.num_beams == 1 and sampling.json_schema is None:
            sampling.stop = sampling.stop or row["default_stop"]
        template = template_of(self.tokenizer) if is_chat(row) else None
        if sampling.eos_ids is None or sampling.ignore_eos:
            known = [
                token for token in self.tokenizer.eos_ids if token < scheduler.engine.vocab_size
            ]
            sampling.eos_ids = [] if sampling.ignore_eos else known
            if template and not sampling.ignore_eos:
                _stop_at_the_end_of_a_turn(sampling, template.stop)
        sampling.check_sampling(scheduler.engine.vocab_size)
        image = _image(row, scheduler.engine)
        prompt = [0] * scheduler.engine.image_tokens + prompt if prompt else prompt
        source: list[int] = []
        if prompt and scheduler.engine.start_token is not None:
            sampling.require_defaults("An encoder-decoder", ("prompt_logprobs",))
            source = [*prompt, *(self.tokenizer.suffix if is_text else ())]
            prompt, is_text = [scheduler.engine.start_token], True
        scheduler.check(len(prompt), sampling.max_new_tokens, len(source))
        schema = sampling.json_schema
        grammar = None if schema is None else grammar_for(schema, self.tokenizer)
        lead, process = template.lead if template else "", self.process

        def finish(record: Record) -> Record:
            return process(identity_of(number, row) | record) if process else record

        return Request(prompt, sampling, seed, is_text, image, grammar, lead, finish, source=source)

    def require_streams(self) -> None:
        if self.process:
            raise UserError("This model cannot stream: its process_decode_out needs whole outputs.")

    def restart(self) -> None:
        """After a failed step, which has consumed the state. Every request is forgotten."""
        for scheduler in self.schedulers:
            scheduler.state = None  # type: ignore[assignment]
        self.schedulers = [Scheduler(scheduler.engine) for scheduler in self.schedulers]

    def step(self) -> None:
        for scheduler in self.schedulers:
            scheduler.dispatch()
        for scheduler in self.schedulers:
            for generation in scheduler.collect():
                generation.owner.advance(generation)

    def _has_room(self) -> bool:
        return any(scheduler.load < scheduler.engine.num_slots for scheduler in self.schedulers)

    def _tokens(self, row: Record, engine: Engine) -> tuple[list[int], bool]:
        if is_chat(row) or not isinstance(row["prompt"], list):
            most = _LONGEST_TOKEN_CHARACTERS * engine.context
            text, literal = prompt_text(self.tokenizer, row, self.date)
            if len(text) > most:
                raise ContextExceeded(
                    f"The prompt has {len(text):,} characters; the context, {engine.context} "
                    "tokens."
                )
            return prompt_tokens(self.tokenizer, text, literal), True
        ids = values.check("prompt", row["prompt"], list[values.Natural])
        if max(ids, default=0) >= engine.vocab_size:
            raise UserError(
                f"The prompt's token {max(ids)} is outside the vocabulary of {engine.vocab_size}."
            )
        return ids, False


def _stop_at_the_end_of_a_turn(sampling: Sampling, marker: int | str | None) -> None:
    """A base model's EOS is not the marker that it learns from conversations."""
    if isinstance(marker, int):
        sampling.eos_ids = list(dict.fromkeys([*(sampling.eos_ids or ()), marker]))
    elif marker and sampling.num_beams == 1 and sampling.json_schema is None:
        sampling.stop = [*sampling.stop_strings, marker]


def _image(row: Record, engine: Engine) -> Any:
    if ("image" in row) != bool(engine.image_shape):
        raise UserError(f"This model {'needs an' if engine.image_shape else 'takes no'} image.")
    return engine.image_shape and read_image(row["image"], engine.image_shape)
