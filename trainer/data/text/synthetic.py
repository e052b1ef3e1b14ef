"""Random tokens, for benchmarks."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from ...core import files
from ...core.protocols import Batch, Dataset


@dataclasses.dataclass(kw_only=True)
class RandomTokens(Dataset):
    """Fresh tokens for every row: endless for training, else `num_rows` of them."""

    vocab_size: int
    seq_len: int
    seed: int = 0
    num_rows: int = 61

    def prepare(self, runtime: ConfigDict) -> str:
        return files.digest(self.vocab_size, self.seed)

    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        end = 2**62 if self.is_training else self.num_rows
        for first in range(start, end, self.batch_size):
            numbers = range(first + rows.start, min(first + rows.stop, end))
            tokens = np.zeros((len(numbers), self.seq_len + 1), np.int32)
            for place, number in enumerate(numbers):
                generator = np.random.default_rng([self.seed, self.is_training, number])
                tokens[place] = generator.integers(self.vocab_size, size=self.seq_len + 1)
            weights = np.ones((len(numbers), self.seq_len), np.float32)
            yield {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}
