"""Attention over pages for one token a row, without copying the pages out of the pool.

Matrix products need that copy, which here costs more than the arithmetic. XLA reads the pages in
place if nothing gathered is used twice, so each query takes each page for itself.
"""

import jax

_ROWS_TOGETHER = 4
_ROWS_TOGETHER_IN_PLACE = 16
_LARGEST_PAGE_READ_IN_PLACE = 16


def reads_in_place(length: int, page_size: int) -> bool:
    return length == 1 and page_size <= _LARGEST_PAGE_READ_IN_PLACE


def rows_together(rows: int, in_place: bool) -> int:
    """Only a few rows go together, so that short sequences do not wait for long ones."""
    most = _ROWS_TOGETHER_IN_PLACE if in_place else _ROWS_TOGETHER
    return max(n for n in range(1, most + 1) if rows % n == 0)


def scores(query: jax.Array, keys: jax.Array) -> jax.Array:
    return (query * keys).sum(-1)[:, None]


def weighted_sum(probs: jax.Array, values: jax.Array) -> jax.Array:
    return (probs.mT * values).sum(1, keepdims=True)
