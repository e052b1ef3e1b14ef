"""Compares generated text with its reference."""

import re
from fractions import Fraction

from ...core.errors import UserError
from ...core.protocols import Record

_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3}){1,12}|\d{1,40})(\.\d{0,40})?")


def check_pattern(pattern: str | None, references: int) -> None:
    if pattern is None:
        return
    try:
        re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"answer_pattern: '{pattern}' is not a regular expression: {error}."
        ) from None
    if not references:
        raise UserError("answer_pattern has no effect: no row has a reference or a completion.")


def graded(text: str | None, reference: str, pattern: str | None) -> Record:
    """The fields that a record gains. A reference in which the pattern is not found is the answer
    itself."""
    if pattern is None:
        return {
            "reference": reference,
            "exact_match": text is not None and text.strip() == reference.strip(),
        }
    answer, expected = _last_match(pattern, text or ""), _last_match(pattern, reference)
    matches = answer is not None and _meaning(answer) == _meaning(expected or reference.strip())
    return {"reference": reference, "answer": answer, "exact_match": matches}


def _last_match(pattern: str, text: str) -> str | None:
    """The last match's first group that is not empty, or else the whole match."""
    found = list(re.finditer(pattern, text))
    return next(filter(None, found[-1].groups()), found[-1][0]).strip() if found else None


def _meaning(answer: str) -> str | Fraction:
    """Numbers compare by value, so that 1,000 equals 1000.0."""
    return Fraction(answer.replace(",", "")) if _NUMBER.fullmatch(answer) else answer
