"""Whether two models mean the same by each token id."""

from collections.abc import Sequence

from ..core.errors import UserError
from ..data.text.tokenizers import HubTokenizer, Tokenizer
from ..models.config import Architecture


def real_size(tokenizer: Tokenizer | None, architecture: Architecture) -> int:
    """Rows of a head beyond the tokenizer's are padding."""
    return (tokenizer or architecture).vocab_size


def require_same(
    teacher: str, tokenizers: Sequence[Tokenizer | None], sizes: Sequence[int]
) -> None:
    """Both lists have the student's first."""
    ours, theirs = tokenizers
    mistake = f"The teacher {teacher} has another vocabulary than the student:"
    if not (ours and theirs):
        if ours or theirs or sizes[0] != sizes[1]:
            raise UserError(f"{mistake} they need one tokenizer or, without any, one vocab_size.")
        return
    own, other = _pieces(ours), _pieces(theirs)
    for token in range(max(len(own), len(other))):
        pair = [pieces[token] if token < len(pieces) else None for pieces in (other, own)]
        if pair[0] != pair[1]:
            raise UserError(
                f"{mistake} token {token} is {pair[0]!r} to the teacher, but {pair[1]!r} to "
                "the student."
            )


def _pieces(tokenizer: Tokenizer) -> list[str | None]:
    if not isinstance(tokenizer, HubTokenizer):
        tokenizer = HubTokenizer({"kind": "hub", "files": tokenizer.hub_files()})
    return list(map(tokenizer.piece, range(tokenizer.vocab_size)))
