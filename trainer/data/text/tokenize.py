"""Tokenizes a source into the files of a corpus, holding only a small batch at a time."""

import array
import concurrent.futures
import contextlib
import functools
import itertools
import json
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core import console, threads
from ...core.errors import UserError
from ..io.parts import Part
from ..io.sources import Source
from ..io.text_files import CHUNK_CHARACTERS
from .examples import Example, Kind, example_columns, examples_of
from .tokenizers import Tokenizer

EXAMPLE = np.dtype([(field, np.int64) for field in ("end", "row", "kind", "bytes", "characters")])
"""Where an example's tokens end, its source row, its `Kind`, and the size of its scored text."""

_BATCH_CHARACTERS = 2**20
_BATCH_PIECES = 4096
_MARGIN = 128
_WORD_END = re.compile(r"(?<=\w)\W")


class _Piece(NamedTuple):
    """An example or, if that is a long document, a part of it."""

    example: Example
    where: str
    row: int
    text: str
    size: int
    overlap: int
    """How many of its tokens only repeat the end of the piece before."""
    is_first: bool
    is_last: bool


def write_corpus(
    folder: pathlib.Path, source: Source, parts: list[Part], tokenizer: Tokenizer, purpose: str
) -> None:
    """`purpose` is train, eval, or infer, which keeps examples that have nothing to score."""
    training = purpose == "train"
    with contextlib.ExitStack() as stack:
        names = ("tokens.bin", "scored.bin", "examples.bin", "ids.jsonl")
        *outputs, ids = (stack.enter_context((folder / name).open("wb")) for name in names)
        progress = stack.enter_context(console.Progress(f"tokenizing {source.knob}", None, "byte"))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        builder = _Builder(tokenizer, purpose)

        def pieces() -> Iterator[_Piece]:
            columns = example_columns(source, tokenizer)
            rows = itertools.chain.from_iterable(part.rows(columns) for part in parts)
            for number, (where, row) in enumerate(rows):
                if "id" in row:
                    ids.write(json.dumps([number, row["id"]], default=str).encode() + b"\n")
                yield from _pieces_of(row, where, number, tokenizer, training)

        # The tokenizer works on one batch, outside the GIL, while Python stores the one before.
        encoding = (pool.submit(_encode, tokenizer, batch) for batch in _batches(pieces()))
        for current in threads.one_ahead(encoding):
            batch = current.result()
            for output, data in zip(outputs, builder.add(batch), strict=True):
                output.write(data)
            progress.advance(sum(piece.size for piece, _, _ in batch))

    if not builder.length:
        reason = (
            f"no token to learn from, as in {builder.first_dropped}"
            if builder.dropped
            else "no rows"
        )
        raise UserError(f"{source.knob}: {parts[0].name} has {reason}.")
    facts = ("dtype", "only_documents", "dropped", "first_dropped", "left_out")
    (folder / "corpus.json").write_text(
        json.dumps({name: getattr(builder, name) for name in facts})
    )


def encode_examples(
    tokenizer: Tokenizer, examples: list[Example], ending: tuple[int, ...]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids of each, as a corpus frames them, and whether each id is scored."""
    pieces = [_Piece(x, "", 0, x.text, len(x.text.encode()), 0, True, True) for x in examples]
    framed = (_frame(tokenizer, ending, *encoded) for encoded in _encode(tokenizer, pieces))
    return [(np.array(ids, np.int32), np.array(marks, bool)) for ids, marks in framed]


def _pieces_of(
    row: dict[str, Any], where: str, number: int, tokenizer: Tokenizer, training: bool
) -> Iterator[_Piece]:
    try:
        for example in examples_of(row, tokenizer, training):
            text = example.text
            if isinstance(text, str) and (
                example.scored is not None or len(text) <= CHUNK_CHARACTERS
            ):
                yield _Piece(example, where, number, text, len(text.encode()), 0, True, True)
            else:
                for fields in _split(text, tokenizer):
                    yield _Piece(example, where, number, *fields)
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text is not valid Unicode.") from None
    except UserError as error:
        raise (error if where in str(error) else UserError(f"{where}: {error}")) from None


def _split(text: Any, tokenizer: Tokenizer) -> Iterator[tuple[str, int, int, bool, bool]]:
    """Cuts a long document where that changes no token. Each piece starts with the end of the one
    before, so that the tokenizer does not take it for the start of a text."""
    chunks = text
    if isinstance(text, str):
        chunks = (text[at : at + CHUNK_CHARACTERS] for at in range(0, len(text), CHUNK_CHARACTERS))
    held: list[str] = []
    repeated, overlap = "", 0
    for chunk in chunks:
        cuts = _WORD_END.finditer(chunk, _MARGIN, len(chunk) - _MARGIN) if held else ()
        for cut in (match.start() for match in itertools.islice(cuts, 16)):
            left = chunk[cut - _MARGIN : cut]
            alone, joined = tokenizer.encode_batch([left, chunk[cut - _MARGIN : cut + _MARGIN]])
            if joined[: len(alone)] == alone:
                own = "".join([*held, chunk[:cut]])
                yield repeated + own, len(own.encode()), overlap, not repeated, False
                held, chunk, repeated, overlap = [], chunk[cut:], left, len(alone)
                break
        held.append(chunk)
    own = "".join(held)
    yield repeated + own, len(own.encode()), overlap, not repeated, True


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(tokenizer: Tokenizer, batch: list[_Piece]) -> list[tuple[_Piece, list[int], Any]]:
    texts = [piece.text for piece in batch]
    try:
        if any(piece.example.scored is not None for piece in batch):
            encoded = tokenizer.encode_with_offsets(texts)
            for index, piece in enumerate(batch):
                if piece.example.literal:
                    encoded[index] = tokenizer.encode_chat(piece.text, piece.example.literal)
            return [(piece, *pair) for piece, pair in zip(batch, encoded, strict=True)]
        return list(zip(batch, tokenizer.encode_batch(texts), itertools.repeat(None)))
    except UserError as error:
        if len(batch) > 1:
            for piece in batch:
                _encode(tokenizer, [piece])
        raise UserError(f"{batch[0].where}: {error}".removeprefix(": ")) from None


class _Builder:
    """Frames encoded pieces with their special tokens, and marks the tokens that have a loss."""

    def __init__(self, tokenizer: Tokenizer, purpose: str) -> None:
        self._tokenizer, self._keeps_all = tokenizer, purpose == "infer"
        self._ending = tokenizer.eos_ids[:1] if purpose == "train" else ()
        self._token_bytes = functools.cache(lambda token: len(tokenizer.decode([token]).encode()))
        self._bytes = 0
        self.dtype = "H" if tokenizer.vocab_size <= 2**16 else "I"
        self.length, self.dropped, self.first_dropped = 0, 0, ""
        self.only_documents = True
        self.left_out: dict[str, tuple[int, str]] = {}
        """What the chat template dropped, from how many rows, and the first of them."""

    def add(self, batch: list[tuple[_Piece, list[int], Any]]) -> tuple[Any, Any, Any]:
        """The bytes to append to the tokens, their marks and the table of examples."""
        tokens, marks, examples = array.array(self.dtype), bytearray(), array.array("q")
        for piece, ids, offsets in batch:
            kind, text, spans, _, left_out = piece.example
            for what in left_out:
                count, first = self.left_out.get(what, (0, piece.where))
                self.left_out[what] = count + 1, first
            framed, scored = _frame(
                self._tokenizer, self._ending, piece, ids[piece.overlap :], offsets
            )
            if piece.is_first and piece.is_last and not (ids and (self._keeps_all or 1 in scored)):
                if kind >= Kind.WRONG_CHOICE:
                    raise UserError(f"{piece.where}: a choice has no token to score.")
                self.dropped += 1
                self.first_dropped = self.first_dropped or piece.where
                continue
            tokens.fromlist(framed)
            marks += scored
            self.length += len(framed)
            self.only_documents &= kind == Kind.DOCUMENT
            if piece.is_first:
                self._bytes = -self._token_bytes(framed[0])
            self._bytes += piece.size
            if spans is not None:
                answer = "".join(text[start:end] for start, end in spans)
                examples.extend((self.length, piece.row, kind, len(answer.encode()), len(answer)))
            elif piece.is_last:
                examples.extend((self.length, piece.row, kind, self._bytes, 0))
        return tokens, marks, examples


def _frame(
    tokenizer: Tokenizer, ending: tuple[int, ...], piece: _Piece, ids: list[int], offsets: Any
) -> tuple[list[int], bytearray]:
    kind, spans = piece.example.kind, piece.example.scored
    if spans is None:
        scored = b"\1" * len(ids)
    else:
        inside = np.zeros(len(ids), bool)
        for start, end in spans:
            # A token that straddles the start counts. One of only spaces may have no width.
            inside |= (offsets[:, 1] > start) & (np.minimum(offsets[:, 0], offsets[:, 1] - 1) < end)
        scored = inside.tobytes()
    before = tokenizer.missing_prefix(ids) if piece.is_first and kind != Kind.CHAT else ()
    after: tuple[int, ...] = ()
    if piece.is_last and kind != Kind.CHAT:
        after = tokenizer.suffix or (() if tuple(ids[-1:]) == ending else ending)
    marks = bytearray(len(before)) + scored + b"\1" * len(after)
    if piece.is_first and marks:
        marks[0] = 0
    return [*before, *ids, *after], marks
