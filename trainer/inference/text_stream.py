"""Turns tokens into text as they come, never splitting a character or leaking a stop string."""

import os
from collections.abc import Sequence

from ..data.text.tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class TextStream:
    """Decodes one sequence's tokens to text, piece by piece."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        prompt_is_text: bool,
        lead: str = "",
        markers: Sequence[str] = (),
    ) -> None:
        """Only a prompt given as ids can end inside a character, which the output completes.
        If the output starts with `lead`, that is dropped. The special tokens in `markers` are
        spelt out for a parser; they are not text, so no stop string is looked for in them."""
        self._lead, self._spelt = lead, tokenizer.special_ids(stops)
        self._markers = tokenizer.special_ids(markers)
        self._tokenizer, self._stops = tokenizer, stops
        self._held, self._told = "", 0
        self.stopped = False
        self._restart(prompt)
        self._unfinished = 0
        if not prompt_is_text:
            texts = (tokenizer.decode(self._window[: -cut or None]) for cut in range(4))
            told = next((len(t) for t in texts if not t.endswith(_INCOMPLETE)), self._told)
            self._told, self._unfinished = told, self._told - told

    def add(self, token: int) -> str:
        """The text that is now safe to show. `stopped` tells whether a stop string has appeared."""
        self._window.append(token)
        decoded = self._tokenizer.decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        news = complete[self._told :]
        if news:  # If the prompt's last character was never completed, it is still not output.
            news = news[: self._unfinished].lstrip(_INCOMPLETE) + news[self._unfinished :]
            self._unfinished = 0
        news += self._spelt.get(token, "")  # Special tokens have no text, unless a stop names them.
        if news and self._lead:
            shared = os.path.commonprefix([news, self._lead])  # noqa: RUF071
            news = news[len(shared) :]
            self._lead = "" if news else self._lead[len(shared) :]
        self._held += news
        self._told = max(self._told, len(complete))
        if complete == decoded:
            self._restart(self._window)

        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            self.stopped = True
            text, self._held = self._held[: min(found)], ""
            return text
        if token in self._markers and token not in self._spelt:
            self._lead = ""
            return self.flush() + self._markers[token]
        starts = (
            at
            for at in range(len(self._held))
            if any(stop.startswith(self._held[at:]) for stop in self._stops)
        )
        safe = next(starts, len(self._held))
        text, self._held = self._held[:safe], self._held[safe:]
        return text

    def flush(self) -> str:
        """What was held as the possible start of a stop string. Half a character is dropped."""
        text, self._held = self._held, ""
        return text

    def _restart(self, tokens: Sequence[int]) -> None:
        """Keeps a few tokens, from the start of a character: spacing can depend on them."""
        windows = (list(tokens[-size:]) for size in range(_CONTEXT_TOKENS, 3 * _CONTEXT_TOKENS))
        self._window = next(filter(self._starts_whole, windows), list(tokens[-_CONTEXT_TOKENS:]))
        self._told = len(self._tokenizer.decode(self._window))

    def _starts_whole(self, window: list[int]) -> bool:
        # Some tokenizers garble a whole run of bytes whose last character is incomplete.
        texts = (self._tokenizer.decode(window[: -cut or None]) for cut in range(4))
        return any(text and not text.startswith(_INCOMPLETE) for text in texts)
