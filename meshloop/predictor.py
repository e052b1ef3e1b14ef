"""Text generation from Python."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .start import Folder, Model, begin_with_knobs
from .trainer.core.errors import UserError, unknown
from .trainer.core.protocols import Record
from .trainer.data.text import conversation
from .trainer.inference.generator import ROW_SETTINGS
from .trainer.loops import follow, generators


class Predictor:
    """Generates text from a job's best or newest checkpoint, or from pretrained weights.

    Keywords that are not flags set knobs: `Predictor("hf.Pretrained", pretrained="gpt2")`. The
    methods take any sampling knob, and `seed`, as keywords. Use one from one thread at a time.
    """

    def __init__(self, model: Model, job_log_dir: Folder = None, **flags_and_knobs: Any) -> None:
        session, weights = follow.open_weights(
            *begin_with_knobs(model, job_log_dir, flags_and_knobs), for_engine=True
        )
        self.generator = generators.make_generator(session, weights.params)
        self._numbers = itertools.count()

    def predict(self, texts: Iterable[Any], **settings: Any) -> list[str]:
        """The continuation of each prompt. Raises if one is refused."""
        results = list(self.generate(texts, **settings))
        for number, result in enumerate(results):
            if "error" in result:
                raise UserError(f"Prompt {number}: {result['error']}")
        return [result["text"] for result in results]

    def generate(self, prompts: Iterable[Any], **settings: Any) -> Iterator[Record]:
        """A whole result for each prompt, in order: `text`, `tokens`, `finish_reason` and so on.

        A prompt is text, token ids, a list of messages, or a row as in `decode_files`.
        """
        if isinstance(prompts, str | dict):
            raise UserError("Pass a list of prompts, even of one.")
        return self.generator.run(
            (next(self._numbers), _row(prompt, settings)) for prompt in prompts
        )

    def stream(self, text: Any, **settings: Any) -> Iterator[str]:
        """The continuation of one prompt, piece by piece. Closing the iterator cancels it."""
        pieces: collections.deque[str] = collections.deque()

        def keep(sample: int, piece: Record) -> None:
            if piece["text"] and not sample:
                pieces.append(piece["text"])

        self.generator.require_streams()
        request = self.generator.prepare(next(self._numbers), _row(text, settings))
        answer = self.generator.start(request, keep)
        try:
            while pieces or answer.result is None:
                if pieces:
                    yield pieces.popleft()
                else:
                    self.generator.step()
        finally:
            answer.cancel()
        if "error" in answer.result:
            raise UserError(answer.result["error"])


def _row(prompt: Any, settings: Mapping[str, Any]) -> Record:
    if not isinstance(prompt, dict):
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        prompt = {"messages" if is_chat else "prompt": prompt}
    row, known = (
        {**settings, **prompt},
        ("prompt", "messages", "image", "id", *conversation.FIELDS, *ROW_SETTINGS),
    )
    for name in row.keys() - set(known):
        raise unknown("sampling setting", name, known)
    if not row.keys() & {"prompt", "messages"}:
        raise UserError(f"A row needs a prompt or messages; this one has {sorted(row)}.")
    return row
