"""Reads fixed text and JSON or Python literals from a reply. A mismatch raises ValueError."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

KEY = r"[^\n<>\"'=(){},]{1,128}?"
_JSON = json.JSONDecoder(strict=False)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(?:x\w{2}|U\w{8}|.)|\"", re.DOTALL)


class Cursor:
    """A position in a text, which moves past what is read."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def skip(self, *fixed: str) -> bool:
        """Moves past the first of these texts that comes next."""
        for text in fixed:
            if found := re.compile(loose(text)).match(self.text, self.at):
                self.at = found.end()
                return True
        return False

    def expect(self, *fixed: str) -> None:
        if not self.skip(*fixed):
            raise ValueError(f"Expected {fixed[0]!r}.")

    def peek(self) -> str:
        return self.take(r"(?=(.))", group=1)

    def take(self, pattern: str, group: int = 0) -> str:
        found = re.compile(rf"\s*+({pattern})", re.DOTALL).match(self.text, self.at)
        if not found:
            raise ValueError(f"Expected {pattern!r}.")
        self.at = found.end()
        return found[group + 1]

    def until(self, pattern: str) -> str:
        """The text before the next match, which is passed too."""
        found = re.compile(pattern).search(self.text, self.at)
        if not found:
            raise ValueError(f"Expected {pattern!r}.")
        text, self.at = self.text[self.at : found.start()], found.end()
        return text

    def json_object(self) -> dict[str, Any]:
        self.take(r"(?=\{)")
        value, self.at = _JSON.raw_decode(self.text, self.at)
        return value

    def literal(self, quote: str) -> Any:
        """A value as JSON or Python writes it, or with bare keys and with strings in `quote`."""
        if quote and self.skip(quote):
            return self.until(re.escape(quote))
        if self.skip("["):
            return [self.literal(quote) for _ in self._items("]")]
        if self.skip("{"):
            return {self._key(quote): self.literal(quote) for _ in self._items("}")}
        if self.peek() in "\"'":
            text = self.take(r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)*+'")[1:-1]
            return _JSON.decode(f'"{_ESCAPE.sub(_as_json_escape, text)}"')
        word = self.take(r"[\w.+\-]++")
        return _JSON.decode(_WORDS.get(word, word))

    def _key(self, quote: str) -> str:
        is_quoted = self.peek() in "\"'" or (quote and self.text.startswith(quote, self.at))
        key = self.literal(quote) if is_quoted else self.take(f"{KEY}(?=:)")
        self.expect(":")
        return key

    def _items(self, close: str) -> Iterator[None]:
        if self.skip(close):
            return
        yield
        while not self.skip(close):
            self.expect(",")
            yield


@functools.lru_cache(maxsize=1024)
def loose(fixed: str) -> str:
    """A pattern for `fixed` with any white space before each of its words and signs."""
    return "".join(rf"\s*+{re.escape(piece)}" for piece in re.findall(r"\w+|\S", fixed))


def _as_json_escape(found: re.Match[str]) -> str:
    escape = found[0]
    if len(escape) > 2:
        return json.dumps(chr(min(int(escape[2:], 16), 0x110000)))[1:-1]
    return {'"': '\\"', "\\'": "'"}.get(escape, escape)
