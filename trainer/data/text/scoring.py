"""From the losses of single tokens to the scores of examples and of the whole set."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.protocols import Record
from .corpus import Corpus
from .examples import Kind


class Scoreboard:
    """Adds up token losses for each example of an evaluation set."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora = corpora
        self._ends = [np.ascontiguousarray(corpus.examples["end"]) for corpus in corpora]
        # For each example: its summed loss, its scored tokens, and how many were predicted.
        self._sums = [np.zeros((len(corpus.examples), 3)) for corpus in corpora]

    def add(self, index: int, inputs: np.ndarray, losses: np.ndarray, correct: np.ndarray) -> None:
        """`inputs` holds the position in corpus `index` from which each prediction was made."""
        marks = self._corpora[index].scored
        scored = (inputs >= 0) & (True if marks is None else marks[inputs + 1])
        examples = np.searchsorted(self._ends[index], inputs[scored], side="right")
        sums = np.stack([losses[scored], np.ones(len(examples)), correct[scored]], axis=1)
        np.add.at(self._sums[index], examples, sums)

    def metrics(self) -> dict[str, float]:
        examples = np.concatenate([corpus.examples for corpus in self._corpora])
        loss, tokens, correct = np.concatenate(self._sums).T
        metrics = {"perplexity": _exp(loss.sum() / tokens.sum())}
        if all(corpus.scored is not None for corpus in self._corpora) and examples["bytes"].sum():
            metrics["bits_per_byte"] = loss.sum() / math.log(2) / examples["bytes"].sum()
        if (completions := examples["kind"] == Kind.COMPLETION).any():
            metrics["exact_match"] = (correct == tokens)[completions].mean()
            metrics["example_perplexity"] = _exp(loss[completions].mean())
        if (examples["kind"] == Kind.RIGHT_CHOICE).any():
            rows = [record for record in self.records() if "label" in record]
            metrics["accuracy"] = np.mean([row["choice"] == row["label"] for row in rows])
            metrics["accuracy_norm"] = np.mean([row["choice_norm"] == row["label"] for row in rows])
        return {name: float(value) for name, value in metrics.items()}

    def records(self) -> Iterator[Record]:
        first = 0
        for corpus, sums in zip(self._corpora, self._sums, strict=True):
            ids, rows = corpus.row_ids(), corpus.examples["row"]
            for members in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows)) + 1):
                row = int(rows[members[0]])
                yield {
                    "id": ids.get(row, first + row),
                    **_record(corpus.examples[members], sums[members]),
                }
            first += int(rows[-1]) + 1


def _record(examples: np.ndarray, sums: np.ndarray) -> dict[str, Any]:
    loss, tokens, correct = sums.T
    record = {"loss": float(loss.sum() / tokens.sum()), "weight": int(tokens.sum())}
    if examples["kind"][0] == Kind.COMPLETION:
        record["exact_match"] = bool(correct[0] == tokens[0])
    elif examples["kind"][0] >= Kind.WRONG_CHOICE:
        record |= {
            "label": int(examples["kind"].argmax()),
            "choice": int(loss.argmin()),
            "choice_norm": int((loss / examples["characters"]).argmin()),
            "choice_logprobs": (-loss).tolist(),
        }
    return record


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf
