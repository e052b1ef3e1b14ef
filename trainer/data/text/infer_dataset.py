"""Text for `infer`: an example to a row, and one record for each row of the user's files."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.protocols import Batch, Record
from ..io.sources import Source
from .examples import Kind, example_columns
from .rows import PackedRows, Rows


class TextExamples:
    """Goes before a `TextDataset` in the bases of a class, and uses what that has prepared."""

    purpose = "infer"
    source: Source
    tokenizer: Any
    batch_size: int
    batches: Callable[[int, range], Iterator[Batch]]
    _tables: list[Rows]

    def first_row_of(self, example: int) -> int:
        return int(np.searchsorted(self._owners()[0], example))

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        owners, examples, kinds = self._owners()
        at = self.first_row_of(first_example)
        given = itertools.chain.from_iterable(
            zip(batch["weights"] > 0, batch["segment_ids"] > 0, strict=True)
            for batch in self.batches(at, range(self.batch_size))
        )
        for number, fields in itertools.islice(enumerate(self._fields()), first_example, None):
            end = int(np.searchsorted(owners, number, side="right"))
            found = [
                _joined([(next(rows), *next(given)) for _ in windows])
                for _, windows in itertools.groupby(examples[at:end])
            ]
            record = {"id": number, **fields}
            if not found:
                record["error"] = "The text has no token."
            elif kinds[at] >= Kind.WRONG_CHOICE:
                record |= {name: [np.asarray(x[name]).tolist() for x in found] for name in found[0]}
            else:
                record |= found[0]
            yield record
            at = end

    def _fields(self) -> Iterator[Record]:
        """In the order of the corpora: all text, then each token file."""
        columns, parts = (
            example_columns(self.source, self.tokenizer, keep_others=True),
            self.source.parts(),
        )
        for part in sorted(parts, key=lambda part: part.holds_tokens):
            for where, row in [(part.name, {})] if part.holds_tokens else part.rows(columns):
                is_file = where == part.name
                yield {"file": where} if is_file else row

    def _owners(self) -> np.ndarray:
        """For each row: the number of its record, of its example, and the example's kind."""
        found, tokens_from = [], None
        for index, table in enumerate(self._tables):
            assert isinstance(table, PackedRows)
            examples = table.examples_of_rows()
            facts = table.corpus.examples[examples]
            first = 0
            if table.corpus.scored is None:  # Token files come last, and each is one record.
                tokens_from = tokens_from or sum(1 for _ in self._fields()) - len(self._tables)
                first = tokens_from + index
            found.append(np.stack([facts["row"] + first, examples, facts["kind"]]))
        return np.concatenate(found, axis=1)


def _joined(windows: list[tuple[Record, np.ndarray, np.ndarray]]) -> Record:
    """Each window has its outputs, its scored positions and its real ones. Outputs named `token_*`
    are joined at the scored positions; numbers add up; other arrays are averaged by tokens."""
    record: dict[str, Any] = {}
    for name, first in windows[0][0].items():
        parts = [outputs[name] for outputs, _, _ in windows]
        if name.startswith("token_") and np.ndim(first):
            record[name] = np.concatenate([outputs[name][scored] for outputs, scored, _ in windows])
        elif len(windows) == 1:
            record[name] = first
        elif np.ndim(first):
            record[name] = np.average(parts, 0, [real.sum() for _, _, real in windows])
        else:
            record[name] = np.sum(parts)
    return record
