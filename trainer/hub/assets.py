"""Builders for what an experiment reads once and its checkpoints then carry."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.errors import UserError
from ..core.protocols import Assets
from ..data.io.sources import Source
from ..data.text import tokenizers
from ..data.text.embedding import TextSettings
from ..data.text.examples import all_text
from ..data.text.tokenizers import Spec, Tokenizer
from ..layers.pooling import Pooling
from ..models.config import Architecture
from ..models.families import table as families
from ..models.families.common import HubConfig
from . import adapter, additions, folder, quantized_files
from . import tokenizer as hub_tokenizer
from .load import HubWeights
from .sentence_modules import SentenceModules


@dataclasses.dataclass(frozen=True)
class TokenizerChanges:
    """The knobs that change a tokenizer."""

    add_bos: bool | None = None
    chat_template: str | None = None
    add_tokens: Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def apply(self, assets: Assets, read: Callable[[], Spec | None]) -> Any:
        """To what `read` gives, or to the tokenizer that a checkpoint has supplied."""

        def changed() -> Spec | None:
            if not (spec := read()) and (self.chat_template or self.add_tokens):
                raise UserError(
                    "chat_template and add_tokens need a tokenizer, and the model has none."
                )
            return spec and additions.extended(spec, self.chat_template, self.add_tokens)

        tokenizer = assets.built(
            "tokenizer", changed, lambda spec: spec and tokenizers.from_spec(spec)
        )
        if not self.chat_template_kwargs:
            return tokenizer
        if not (tokenizer and tokenizer.chat_template):
            raise UserError(
                "chat_template_kwargs has no effect: the tokenizer has no chat template."
            )
        return tokenizer.with_variables(self.chat_template_kwargs)


def load_tokenizer(
    name: str,
    assets: Assets,
    sources: Sequence[Source] = (),
    changes: TokenizerChanges | None = None,
    model: str | None = None,
    vocab_size: int | None = None,
) -> Tokenizer:
    """`name` is `byte`, `char` for the characters in `sources`, `bpe` for `vocab_size` tokens
    learned from them, or a hub name, a folder or a `tokenizer.json`. `model` names the published
    model that it must suit, if any."""
    changes = changes or TokenizerChanges()

    def read_spec() -> Spec:
        if name not in ("byte", "char", "bpe"):
            spec = hub_tokenizer.read(name, changes.add_bos, may_grow=model is None)
            if spec is None:
                raise UserError(f"{name} has no tokenizer.json.")
            return spec
        if changes.add_bos:
            raise UserError(f"The {name} tokenizer has no BOS token, so add_bos cannot be true.")
        if name == "bpe":
            return tokenizers.bpe_spec(all_text(sources), vocab_size)
        return {"kind": "byte"} if name == "byte" else tokenizers.char_spec(all_text(sources))

    def read() -> Spec:
        spec = read_spec()
        if model:
            hub_tokenizer.check_same_vocabulary(tokenizers.from_spec(spec), name, model)
        return spec

    return changes.apply(assets, read)


def pretrained_tokenizer(
    weights: HubWeights, assets: Assets, changes: TokenizerChanges
) -> Tokenizer | None:
    """A folder without one can still be exported, or trained on token files."""

    def read() -> Spec | None:
        names = [weights.adapter.name, weights.name] if weights.adapter else [weights.name]
        spec = next(
            filter(None, (hub_tokenizer.read(n, changes.add_bos, may_grow=False) for n in names)),
            None,
        )
        if not (tokens := weights.adapter and weights.adapter.tokens):
            rows = families.architecture_of(weights.config).vocab_size
            return spec and hub_tokenizer.within_rows(spec, rows, weights.name)
        if not spec or max(tokens) >= (end := tokenizers.from_spec(spec).vocab_size):
            raise UserError(f"{names[0]}: no tokenizer has all of its trainable_token_indices.")
        first = end
        while first - 1 in tokens:
            first -= 1
        return spec | {"new_tokens": [first, end], "trained_tokens": sorted(tokens)}

    return changes.apply(assets, read)


def pretrained_weights(
    name: str | None,
    assets: Assets,
    skip: Sequence[str] = (),
    tokenizer: Tokenizer | None = None,
    labels: Sequence[str] = (),
) -> HubWeights:
    """`name` may be that of an adapter, which then names the model."""
    if not name:
        raise UserError(
            "Name a hub model or a folder, as in --fdl.pretrained=openai-community/gpt2."
        )
    if "hub_config" not in assets.values:
        config = adapter.read_config(name)
        base = config["base_model_name_or_path"] if config else name
        written = folder.read_config(base)
        quantized_files.check(written)
        family = families.get_family(written.get("model_type"))
        written = family.complete_config(written, lambda: folder.tensor_names(base))
        if found := SentenceModules.read(name) or SentenceModules.read(base):
            assets.values["sentence_modules"] = dataclasses.asdict(found)
        assets.values |= {"adapter_config": config} if config else {}
        assets.values |= {
            "resolved_config": families.resolve(written),
            "hub_config": written,
            "generation_config": folder.read_generation_config(name)
            or folder.read_generation_config(base),
        }
    written, config = assets.values["hub_config"], assets.values.get("adapter_config")
    modules = assets.values.get("sentence_modules")
    return HubWeights(
        config["base_model_name_or_path"] if config else name,
        assets.remember("resolved_config", lambda: families.resolve(_as_trained(written))),
        written,
        assets.values.get("generation_config", {}),
        skip,
        config and adapter.Adapter(name, config, families.get_family(written["model_type"])),
        tokenizer.new_tokens if tokenizer else range(0),
        labels,
        modules and SentenceModules(**modules),
    )


def pooling_of(weights: HubWeights) -> Pooling:
    return weights.sentence_modules.pooling() if weights.sentence_modules else Pooling()


def text_settings(weights: HubWeights, arch: Architecture, seq_len: int | None) -> TextSettings:
    """`seq_len` goes before the folder's limit on a text's length."""
    modules = weights.sentence_modules
    settings = modules.text_settings() if modules else TextSettings()
    return settings._replace(longest=seq_len or min(settings.longest or arch.context, arch.context))


def adapter_settings(weights: HubWeights, assets: Assets) -> dict[str, Any]:
    """The LoRA knobs that an adapter stands for. A whole model has none."""
    found = weights.adapter
    return assets.remember("adapter", lambda: found.summary(weights.tensors)) if found else {}


def trained_tokens_of(tokenizer: Tokenizer | None) -> tuple[int, ...]:
    return tokenizer.trained_tokens if tokenizer else ()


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
    """A model may have more rows than its tokenizer has tokens, but never fewer. It grows to take
    the tokens that were added."""
    if tokenizer and asked and tokenizer.new_tokens and asked >= tokenizer.new_tokens.start:
        return max(asked, tokenizer.vocab_size)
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
    size = vocabulary_size(tokenizer, architecture.vocab_size)
    architecture = dataclasses.replace(architecture, vocab_size=size)
    if not architecture.learns_positions:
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
