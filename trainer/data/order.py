"""The endless, shuffled order of training rows."""

import bisect
import zlib
from collections.abc import Mapping, Sequence
from typing import Any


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
