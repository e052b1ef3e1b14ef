"""A source's tokens, memory-mapped: from the token cache, or from the user's own token file."""

import dataclasses
import json
import pathlib
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from ...config.runtime import cache_folder
from ...core import code, console, files
from ...core.errors import UserError
from ..io.cache import built_once, mapped
from ..io.columns import IGNORE
from ..io.parts import Part
from ..io.sources import Source
from ..io.text_files import suffix_of
from . import token_files
from .tokenize import EXAMPLE, write_corpus
from .tokenizers import Tokenizer

_SCAN_TOKENS = 2**22


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The tokens of one source, and where its examples lie."""

    folder: pathlib.Path
    content: str
    """A digest of the source alone, whatever the tokenizer."""
    tokens: np.ndarray
    scored: np.ndarray | None
    """Whether each token has a loss; never the first of an example. None: all but the first."""
    examples: np.ndarray
    only_documents: bool

    def row_ids(self) -> dict[int, Any]:
        """The `id` of each source row that has one."""
        path = self.folder / "ids.jsonl"
        return dict(map(json.loads, path.read_bytes().splitlines())) if path.exists() else {}


def open_corpora(
    source: Source,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    token_dtype: str,
    purpose: str,
    runtime: ConfigDict,
) -> list[Corpus]:
    """One corpus for all the text in `source`, then one for each token file."""
    parts = source.parts()
    texts = [part for part in parts if not part.holds_tokens]
    corpora = [_tokenized(source, texts, tokenizer, purpose, runtime)] if texts else []
    return corpora + [
        _token_file(part, vocab_size, token_dtype, runtime) for part in parts if part.holds_tokens
    ]


def _tokenized(
    source: Source,
    parts: list[Part],
    tokenizer: Tokenizer | None,
    purpose: str,
    runtime: ConfigDict,
) -> Corpus:
    if tokenizer is None:
        raise UserError(
            f"{source.knob} holds text, but the model has no tokenizer. Set --fdl.tokenizer."
        )
    content, key = content_and_key(source, parts, tokenizer, runtime, purpose)
    folder = built_once(
        cache_folder(runtime, "tokens") / key,
        lambda draft: write_corpus(draft, source, parts, tokenizer, purpose),
    )
    facts = json.loads((folder / "corpus.json").read_text())
    if facts["dropped"] and purpose != "infer":
        console.say(
            f"{source.knob}: dropped {facts['dropped']:,} rows that have no token to learn from; "
            f"the first is {facts['first_dropped']}."
        )
    for what, (count, first) in facts["left_out"].items():
        console.say(
            f"{source.knob}: the chat template leaves out {what} in {count:,} rows, so that has "
            f"no loss; the first is {first}."
        )
    return Corpus(
        folder,
        content,
        mapped(folder / "tokens.bin", facts["dtype"]),
        mapped(folder / "scored.bin", bool),
        mapped(folder / "examples.bin", EXAMPLE),
        facts["only_documents"],
    )


def content_and_key(
    source: Source, parts: list[Part], tokenizer: Tokenizer, runtime: ConfigDict, settings: Any
) -> tuple[str, str]:
    """A digest of the parts alone, and the name in the token cache of what is made of them."""
    renames = {column: field for column, field in source.columns.items() if field != IGNORE}
    content = files.digest(
        [part.fingerprint(runtime) for part in parts], renames, *source.reading_rules
    )
    formats = [suffix_of(epath.Path(part.name)) for part in parts]
    key = files.digest(_code(), content, source.columns, formats, tokenizer.fingerprint, settings)
    return content, key


def _code() -> list[str]:
    """What makes tokens of rows. A change elsewhere in meshloop leaves the cache valid."""
    libraries = [name for name in code.libraries() if name.startswith(("tokenizers", "transform"))]
    return [code.folder_digest(pathlib.Path(__file__).parents[1]), *libraries]


def _token_file(part: Part, vocab_size: int, dtype: Any, runtime: ConfigDict) -> Corpus:
    content = files.digest(part.fingerprint(runtime), dtype)
    root, path = cache_folder(runtime, "tokens"), pathlib.Path(part.name)
    if files.is_remote(part.name):
        copy = built_once(
            root / f"{content}-copy", lambda to: epath.Path(part.name).copy(to / path.name)
        )
        path = copy / path.name
    try:
        dtype, offset = token_files.layout_of(path, dtype)
        tokens = mapped(path, dtype, offset)
        if len(tokens) < 2:
            raise ValueError("it has no token to learn from")
        if not offset:
            token_files.check_width(tokens, vocab_size)
        tokens = tokens[slice(*(round(share * len(tokens)) for share in part.span))]
        if len(tokens) < 2:
            raise ValueError("eval_fraction leaves one side of it no token to learn from")
    except ValueError as error:
        raise UserError(f"Cannot read {part.name} as {dtype} token ids: {error}.") from None

    def find_range(draft: pathlib.Path) -> None:
        starts = range(offset, path.stat().st_size, _SCAN_TOKENS * tokens.itemsize)
        chunks = (np.fromfile(path, dtype, _SCAN_TOKENS, offset=start) for start in starts)
        ends = [int(end) for chunk in chunks for end in (chunk.min(), chunk.max())]
        (draft / "range.json").write_text(json.dumps([min(ends), max(ends)]))

    folder = built_once(root / files.digest(_code(), content, str(dtype), offset), find_range)
    least, most = json.loads((folder / "range.json").read_text())
    if least < 0 or most >= vocab_size:
        raise UserError(
            f"{part.name} holds token ids from {least} to {most}, but the model's vocabulary has "
            f"{vocab_size}. It was made with another tokenizer, or token_dtype is not {dtype}."
        )
    examples = np.zeros(1, EXAMPLE)
    examples["end"] = len(tokens)
    return Corpus(folder, content, tokens, None, examples, only_documents=True)
