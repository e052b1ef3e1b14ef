"""Text with masked tokens, for an encoder."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict

from ...core.errors import UserError
from ...core.protocols import Batch, Dataset, Record
from .corpus import Corpus
from .embedding import EmbeddedText, Texts
from .predictions import Predictions
from .rows import PackedRows, Rows
from .tokenizers import HubTokenizer

_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1
"""Of the chosen tokens. The rest stay as they are."""


@dataclasses.dataclass(kw_only=True)
class MaskedText(EmbeddedText):
    """Training chooses other tokens in each epoch, and evaluation always the same ones."""

    mask_fraction: float = 0.15

    def for_method(self, method: str) -> Dataset:
        if method in ("embed", "predict"):
            return super().for_method("embed")
        texts = Texts.like(self, self.settings)
        return Predictions(name=self.name, batch_size=self.batch_size, texts=texts)

    def prepare(self, runtime: ConfigDict) -> str:
        if self.tokenizer and self.seq_len <= len(self.tokenizer.prefix + self.tokenizer.suffix):
            raise UserError(f"seq_len ({self.seq_len}) leaves no room between the special tokens.")
        return super().prepare(runtime)

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        [table], every_row = self._tables, self._order.batches(0, range(self.batch_size))
        examples, ends = table.corpus.examples, np.ascontiguousarray(table.corpus.examples["end"])
        sums = np.zeros((len(examples), 2))
        for output, (numbers, draws) in zip(outputs, every_row, strict=True):
            index, _ = table.locate(numbers, draws, self._length)
            chosen = table.read(numbers, draws, self._length)["weights"] > 0
            losses = output["losses"][: len(numbers)][chosen]
            owners = np.searchsorted(ends, index[chosen], side="right")
            np.add.at(sums, owners, np.stack([losses, np.ones(len(losses))], axis=1))
        ids, (loss, count) = table.corpus.row_ids(), sums.sum(0)
        if not count:
            raise UserError(f"{self.source.knob} is so short that no token of it is masked.")
        records = (
            {"id": ids.get(row, row), "loss": total / n if n else None, "weight": int(n)}
            for row, (total, n) in zip(examples["row"].tolist(), sums.tolist(), strict=True)
        )
        return {"perplexity": math.exp(min(loss / count, 700))}, records

    def _needs_segments(self) -> bool:
        return True

    def _cut(self, corpus: Corpus) -> Rows:
        tokenizer = self.tokenizer
        if corpus.scored is None or not corpus.only_documents:
            raise UserError(
                f"{self.source.knob}: an encoder takes text files, or rows with a text."
            )
        if not (isinstance(tokenizer, HubTokenizer) and "mask_token" in tokenizer.named_tokens):
            raise UserError("Masking needs a tokenizer with a mask_token.")
        masking = self.mask_fraction, self.seed if self.is_training else 0
        return MaskedRows(corpus, self.seq_len, self.purpose, self.packing, tokenizer, *masking)


class MaskedRows(PackedRows):
    """A long text becomes several windows, each between special tokens of its own."""

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        purpose: str,
        packing: bool,
        tokenizer: HubTokenizer,
        fraction: float,
        seed: int,
    ) -> None:
        self._tokenizer, self._fraction, self._seed = tokenizer, fraction, seed
        self._mask = tokenizer.added_ids[tokenizer.named_tokens["mask_token"]]
        self._special = [tokenizer.added_ids[text] for text in tokenizer.special_texts]
        self._ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), self._special)
        super().__init__(corpus, length, purpose, packing, every_token=True)

    def read(self, rows: np.ndarray, draws: np.ndarray, length: int) -> Batch:
        batch, (index, _) = super().read(rows, draws, length), self.locate(rows, draws, length)
        tokens, segments, tokenizer = batch["inputs"], batch["segment_ids"], self._tokenizer
        for place, token in enumerate(tokenizer.prefix):
            tokens[(batch["positions"] == place) & (segments > 0)] = token
        ends = np.nonzero((segments != np.pad(segments[:, 1:], ((0, 0), (0, 1)))) & (segments > 0))
        for place, token in enumerate(reversed(tokenizer.suffix)):
            tokens[ends[0], ends[1] - place] = token
        choice, fate, other = (_uniform(self._seed, draws[:, None], index, n) for n in range(3))
        chosen = (choice < self._fraction) & (segments > 0) & ~np.isin(tokens, self._special)
        random = np.int32(self._ordinary[(other * len(self._ordinary)).astype(int)])
        changed = np.where(fate < _MASKED_SHARE, self._mask, random)
        return batch | {
            "inputs": np.where(chosen & (fate < _MASKED_SHARE + _RANDOM_SHARE), changed, tokens),
            "targets": tokens,
            "weights": chosen.astype(np.float32),
        }

    def _windows(self, examples: range) -> Iterator[tuple[int, int]]:
        """Windows overlap where `read` will put the special tokens."""
        frame, ends = (
            len(self._tokenizer.prefix + self._tokenizer.suffix),
            self.corpus.examples["end"],
        )
        start = int(ends[examples.start - 1]) if examples.start else 0
        for end in ends[examples.start : examples.stop].tolist():
            for at in range(start, end - frame, self._length - frame):
                yield at, min(self._length, end - at)
            start = end


def _uniform(*numbers: np.ndarray | int) -> np.ndarray:
    """A hash in [0, 1), so that a token's fate does not depend on how rows are packed or shared."""
    x = np.zeros(1, np.uint64)
    for number in numbers:
        x = x + np.asarray(number).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x >> np.uint64(11)) / 2**53
