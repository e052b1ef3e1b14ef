"""Integer arithmetic that sizes and padding share."""

from typing import Any


def cdiv(a: Any, b: int) -> Any:
    """`a / b`, rounded up. `a` may be an array."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple
