"""The inputs of decoding."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from ...core import files
from ...core.errors import UserError
from ..io.cache import content_digest
from ..io.columns import Columns
from ..io.fields import text_field
from ..io.readers import Row
from ..io.sources import Source
from . import conversation

_SHAPES = (("prompt",), ("messages",))


def is_chat(row: Mapping[str, Any]) -> bool:
    """As in training, `messages` go before a `prompt` that has no `completion`."""
    has_messages = row.get("messages") not in (None, "") or "prompt" not in row
    return has_messages and not row.keys() >= {"prompt", "completion"}


def identity_of(number: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields by which an output record names its input."""
    return {
        "id": row.get("id", number),
        "prompt": row.get("messages" if is_chat(row) else "prompt"),
    }


def reference_of(row: Mapping[str, Any]) -> str | None:
    """The text that the output should equal. An empty one is none."""
    texts = (text_field(row, name) for name in ("reference", "completion") if name in row)
    return next(filter(str.strip, texts), None)


@dataclasses.dataclass(kw_only=True)
class PromptSet:
    """The rows of `source` or, if that names no file, the literal `prompts`."""

    name: str
    source: Source
    prompts: Sequence[str] = ()

    def prepare(self, runtime: ConfigDict, settings: Iterable[str]) -> str:
        """Reads every row once, so that a broken file is found before any work is done. Rows may
        set any of `settings`."""
        optional = ["id", "image", "reference", "completion", *conversation.FIELDS, *settings]
        self._columns = Columns(_SHAPES, optional, self.source.columns)
        self._parts = self.source.parts() if self.source.files or not self.prompts else []
        self.count, images = 0, ""
        for where, row in self.rows():
            self.count += 1
            try:
                reference_of(row)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            if isinstance(row.get("image"), str) and os.path.isfile(row["image"]):
                images = files.digest(images, content_digest(files.resolve(row["image"]), runtime))
        if not self.count:
            raise UserError(f"{self.source.knob}: {self._parts[0].name} has no prompts.")
        contents = [part.fingerprint(runtime) for part in self._parts]
        return files.digest(contents or self.prompts, self.source.columns, images)

    def rows(self) -> Iterator[Row]:
        if not self._parts:
            yield from ((f"prompts[{n}]", {"prompt": text}) for n, text in enumerate(self.prompts))
        for part in self._parts:
            yield from part.rows(self._columns)
