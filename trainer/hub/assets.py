"""Builders for what an experiment reads once and its checkpoints then carry."""

import dataclasses
from collections.abc import Sequence

from ..core.errors import UserError
from ..core.protocols import Assets
from ..data.io.sources import Source
from ..data.text import tokenizers
from ..data.text.examples import all_text
from ..data.text.tokenizers import Tokenizer
from ..models.config import Architecture
from ..models.families import table as families
from ..models.families.common import HubConfig
from . import folder
from . import tokenizer as hub_tokenizer
from .load import HubWeights


def load_tokenizer(
    name: str,
    assets: Assets,
    sources: Sequence[Source] = (),
    add_bos: bool | None = None,
    model: str | None = None,
) -> Tokenizer:
    """`name` is `byte`, `char` for the characters in `sources`, or a hub name, a folder or a
    `tokenizer.json`. `model` names the published model that it must suit, if any."""

    def read_spec() -> tokenizers.Spec:
        if name not in ("byte", "char"):
            spec = hub_tokenizer.read(name, add_bos, may_grow=model is None)
            if spec is None:
                raise UserError(f"{name} has no tokenizer.json.")
            return spec
        if add_bos:
            raise UserError(f"The {name} tokenizer has no BOS token, so add_bos cannot be true.")
        return {"kind": "byte"} if name == "byte" else tokenizers.char_spec(all_text(sources))

    def read() -> tokenizers.Spec:
        spec = read_spec()
        if model:
            hub_tokenizer.check_same_vocabulary(tokenizers.from_spec(spec), name, model)
        return spec

    return assets.built("tokenizer", read, tokenizers.from_spec)


def pretrained_tokenizer(
    weights: HubWeights, assets: Assets, add_bos: bool | None
) -> Tokenizer | None:
    """A folder without one can still be exported, or trained on token files."""
    return assets.built(
        "tokenizer",
        lambda: hub_tokenizer.read(weights.name, add_bos, may_grow=False),
        lambda spec: spec and tokenizers.from_spec(spec),
    )


def pretrained_weights(name: str | None, assets: Assets, skip: Sequence[str] = ()) -> HubWeights:
    if not name:
        raise UserError(
            "Name a hub model or a folder, as in --fdl.pretrained=openai-community/gpt2."
        )
    if "hub_config" not in assets.values:
        written = folder.read_config(name)
        assets.values |= {
            "resolved_config": families.resolve(written),
            "hub_config": written,
            "generation_config": folder.read_generation_config(name),
        }
    written = assets.values["hub_config"]
    resolved = assets.remember("resolved_config", lambda: families.resolve(_as_trained(written)))
    return HubWeights(name, resolved, written, assets.values.get("generation_config", {}), skip)


def _as_trained(config: HubConfig) -> HubConfig:
    """Older checkpoints hold the config as it was written, and were trained on this reading."""
    if config["model_type"] == "gpt2":
        return config
    ignored = {"layer_types"} if config["model_type"] == "mistral" else set()
    kept = {key: value for key, value in config.items() if key not in ignored}
    return {"num_key_value_heads": config["num_attention_heads"]} | kept


def pretrained_architecture(weights: HubWeights, logit_softcap: float | None) -> Architecture:
    arch = families.architecture_of(weights.config)
    return dataclasses.replace(arch, logit_softcap=logit_softcap or arch.logit_softcap)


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
