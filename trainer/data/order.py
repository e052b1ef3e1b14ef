"""The order of rows: endless and shuffled for training, and as they stand for evaluation."""

import bisect
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..core.protocols import Dataset


class RowOrder:
    """Which rows each batch of a dataset has. The arguments are those of `shuffled`."""

    def __init__(
        self,
        dataset: Dataset,
        shares: Sequence[tuple[range, float]],
        seed: int,
        changes: Mapping[int, Sequence[float]],
    ) -> None:
        self._dataset, self._count = dataset, shares[-1][0].stop
        self._order = shuffled(shares, seed, changes) if dataset.is_training else None

    def batches(self, start: int, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch, the numbers of the given rows, and the random number of their epochs."""
        for first in itertools.count(start, self._dataset.batch_size):
            places = range(first + rows.start, first + rows.stop)
            if self._order is not None:
                pairs = [self._order[place] for place in places]
            elif first < self._count:
                pairs = [(place, 0) for place in places if place < self._count]
            else:
                return
            numbers, draws = np.array(pairs, np.int64).reshape(-1, 2).T
            yield numbers, draws


def changes_of_weights(
    files: Any, schedule: Mapping[Any, Mapping[str, float]], batch_size: int
) -> dict[int, list[float]]:
    """`mixture_schedule`, by the row at which each change takes effect."""
    names = list(files) if isinstance(files, dict) else []
    changes = {}
    for step, weights in schedule.items():
        if not str(step).isdecimal() or not any(weights.values()):
            raise UserError(
                f"mixture_schedule must map steps to weights, not all 0. It has {step}: {weights}."
            )
        for name in weights.keys() - set(names):
            raise UserError(
                f"mixture_schedule names {name}, so train_files must be a map with that key."
            )
        changes[int(step) * batch_size] = [weights.get(name, 0) for name in names]
    return changes


def shuffled(
    shares: Sequence[tuple[range, float]],
    seed: int,
    changes: Mapping[int, Sequence[float]] | None = None,
) -> Any:
    """Mixes ranges of row numbers by weight. Item N is a row's number, and a random number that
    is the same throughout that row's epoch. `changes` has other weights from given items on."""
    import grain

    def endless(numbers: range, share: int) -> Any:
        def with_draw(place: int, number: int) -> tuple[int, int]:
            return number, zlib.crc32(f"{seed} {share} {place // len(numbers)}".encode())

        rows = grain.MapDataset.range(numbers.start, numbers.stop)
        return rows.shuffle((seed + share) % 2**32).repeat().map_with_index(with_draw)

    streams = [endless(numbers, share) for share, (numbers, _) in enumerate(shares)]
    weights = [weight for _, weight in shares]
    return streams[0] if len(streams) == 1 else _Mixture(streams, {0: weights, **(changes or {})})


class _Mixture:
    """When the weights change, each stream goes on from where it was."""

    def __init__(self, streams: Sequence[Any], weights: Mapping[int, Sequence[float]]) -> None:
        self._streams, self._starts = streams, sorted(weights)
        self._turns = [_turns(weights[start]) for start in self._starts]
        self._taken = [[0] * len(streams)]
        for turns, start, stop in zip(self._turns, self._starts, self._starts[1:], strict=False):
            counts, active = dict[int, int](), sum(map(bool, weights[start]))
            for place in reversed(range(stop - start)):  # Each stream's last turn has its count.
                share, index = turns[place]
                counts.setdefault(share, index + 1)
                if len(counts) == active:
                    break
            self._taken.append(
                [n + counts.get(share, 0) for share, n in enumerate(self._taken[-1])]
            )

    def __getitem__(self, place: int) -> Any:
        phase = bisect.bisect_right(self._starts, place) - 1
        share, index = self._turns[phase][place - self._starts[phase]]
        return self._streams[share][self._taken[phase][share] + index]


def _turns(weights: Sequence[float]) -> Any:
    """Item N is a stream's number, and how many turns it has had before."""
    import grain

    def counting(share: int) -> Any:
        return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: (share, index))

    active = [share for share, weight in enumerate(weights) if weight]
    return grain.MapDataset.mix(list(map(counting, active)), [weights[share] for share in active])
