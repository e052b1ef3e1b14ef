"""Builders for what an experiment reads once and its checkpoints then carry."""

import dataclasses
from collections.abc import Sequence

from ..core.contracts import Assets
from ..core.errors import UserError
from ..data import tokenizers
from ..data.examples import all_text
from ..data.sources import Source
from ..data.tokenizers import Tokenizer
from ..models import families
from ..models.config import Architecture
from . import folder
from .load import HubWeights


def load_tokenizer(
    name: str, assets: Assets, sources: Sequence[Source] = (), add_bos: bool | None = None
) -> Tokenizer:
    """`name` is `byte`, `char` for the characters in `sources`, or a hub name or folder."""

    def read() -> tokenizers.Spec:
        if name not in ("byte", "char"):
            spec = folder.read_tokenizer(name, add_bos)
            if spec is None:
                raise UserError(f"{name} has no tokenizer.json.")
            return spec
        if add_bos:
            raise UserError(f"The {name} tokenizer has no BOS token, so add_bos cannot be true.")
        return {"kind": "byte"} if name == "byte" else tokenizers.char_spec(all_text(sources))

    return assets.built("tokenizer", read, tokenizers.from_spec)


def pretrained_tokenizer(
    weights: HubWeights, assets: Assets, add_bos: bool | None
) -> Tokenizer | None:
    """A folder without one can still be exported, or trained on token files."""
    return assets.built(
        "tokenizer",
        lambda: folder.read_tokenizer(weights.name, add_bos),
        lambda spec: spec and tokenizers.from_spec(spec),
    )


def pretrained_weights(name: str | None, assets: Assets) -> HubWeights:
    if not name:
        raise UserError(
            "Name a hub model or a folder, as in --fdl.pretrained=openai-community/gpt2."
        )
    return HubWeights(name, assets.remember("hub_config", lambda: folder.read_config(name)))


def pretrained_architecture(weights: HubWeights) -> Architecture:
    return families.architecture_of(weights.config)


def vocabulary_size(tokenizer: Tokenizer | None, asked: int | None) -> int:
    """A model may have more rows than its tokenizer has tokens, but never fewer."""
    if tokenizer and asked and asked < tokenizer.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, more than the model's vocab_size "
            f"of {asked}: they do not match."
        )
    if not (tokenizer or asked):
        raise UserError("A model without a tokenizer needs vocab_size.")
    return asked or (tokenizer.vocab_size if tokenizer else 0)


def fitted(
    architecture: Architecture, tokenizer: Tokenizer | None, seq_len: int | None, assets: Assets
) -> Architecture:
    """Checks the architecture against its data. A table of positions keeps its first size."""
    vocabulary_size(tokenizer, architecture.vocab_size)
    if architecture.rope:
        return dataclasses.replace(architecture, context=max(architecture.context, seq_len or 0))
    context = assets.remember("positions", lambda: architecture.context)
    if seq_len and seq_len > context:
        raise UserError(
            f"seq_len ({seq_len}) exceeds the {context} positions that this model has learned."
        )
    return dataclasses.replace(architecture, context=context)


def window_length(architecture: Architecture, seq_len: int | None) -> int:
    return seq_len or min(architecture.context, 1024)


def vocabulary_of(architecture: Architecture) -> int:
    return architecture.vocab_size
