"""What a job settles before it builds a classifier: its labels, and its padding token."""

from collections.abc import Sequence

from ..core.errors import UserError
from ..core.protocols import Assets
from ..data.io.sources import Source
from ..data.text import labelled
from ..data.text.tokenizers import HubTokenizer, Tokenizer
from .load import HubWeights


def label_names(
    given: Sequence[str | int] | None, weights: HubWeights, source: Source, assets: Assets
) -> tuple[str, ...]:
    def read() -> list[str]:
        return weights.own_labels or labelled.labels_in(source)

    if given:
        assets.values["labels"] = [labelled.label_of({"label": name}) for name in given]
    names = assets.remember("labels", read)
    if len(names) < 2 or len(set(names)) < len(names):
        raise UserError(f"A classifier needs two or more different labels, not {names!r:.200}.")
    return tuple(names)


def pad_id(weights: HubWeights, tokenizer: Tokenizer | None) -> int | None:
    """The config's, the tokenizer's or else its EOS, which is how Transformers' users choose it."""
    if tokenizer is None:
        return None
    configured = weights.written_config.get("pad_token_id")
    if isinstance(configured, int) and 0 <= configured < tokenizer.vocab_size:
        return configured
    own = isinstance(tokenizer, HubTokenizer) and tokenizer.named_tokens.get("pad_token")
    return next(iter([*tokenizer.special_ids([own] if own else []), *tokenizer.eos_ids]), None)
