"""How a file of token ids is laid out. Mistakes raise `ValueError` with the reason."""

import pathlib
from typing import Any

import numpy as np

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # By the number that opens the header.
_SAMPLE_TOKENS = 2**16


def layout_of(path: pathlib.Path, dtype: Any) -> tuple[Any, int]:
    """The ids' type and where they start. A header, NumPy's or llm.c's, overrules `dtype`."""
    with path.open("rb") as file:
        start = file.read(12).ljust(12, b"\0")
    if path.suffix.lower() == ".npy" or start.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise ValueError(f"it holds {array.dtype}{list(array.shape)}, not a list of integers")
        return array.dtype, array.offset
    magic, _, count = np.frombuffer(start, "<u4").tolist()
    if magic not in _LLMC_DTYPES:
        return dtype, 0
    dtype = np.dtype(_LLMC_DTYPES[magic])
    if path.stat().st_size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
        raise ValueError(f"its llm.c header promises {count:,} tokens, and it has another number")
    return dtype, _LLMC_HEADER_BYTES


def check_width(tokens: np.ndarray, vocab_size: int) -> None:
    """Refuses ids that are wider than `token_dtype`, in which every second value is near zero."""
    sample = tokens[:_SAMPLE_TOKENS]
    largest_high_part = (vocab_size - 1) >> 8 * tokens.itemsize
    if len(tokens) % 2 or len(sample) < 8 or sample[::2].max() <= largest_high_part:
        return
    if sample[1::2].max() <= largest_high_part:
        is_64 = tokens.itemsize == 4 or not sample[2::4].any()
        wider = "int64" if is_64 else "uint32"
        raise ValueError(f"its ids seem to be {wider}. Add --fdl.token_dtype={wider}")
