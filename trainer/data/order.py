"""The endless, shuffled order of training rows."""

import zlib
from collections.abc import Sequence
from typing import Any


def shuffled(shares: Sequence[tuple[range, float]], seed: int) -> Any:
    """Mixes ranges of row numbers by weight. Item N is a row's number, and a random number that
    is the same throughout that row's epoch."""
    import grain

    def endless(numbers: range, share: int) -> Any:
        def with_draw(place: int, number: int) -> tuple[int, int]:
            return number, zlib.crc32(f"{seed} {share} {place // len(numbers)}".encode())

        rows = grain.MapDataset.range(numbers.start, numbers.stop)
        return rows.shuffle((seed + share) % 2**32).repeat().map_with_index(with_draw)

    streams = [endless(numbers, share) for share, (numbers, _) in enumerate(shares)]
    weights = [weight for _, weight in shares]
    return streams[0] if len(streams) == 1 else grain.MapDataset.mix(streams, weights)
