"""Published model families: each one's config and tensor names, in both directions."""

import dataclasses

from ...core.errors import UserError
from ..config import Architecture
from . import llama
from .common import Family, HubConfig, require
from .gpt2 import GPT2

FAMILIES = {family.model_type: family for family in (GPT2, *llama.FAMILIES)}


def family_of(config: HubConfig) -> Family:
    if config.get("model_type") not in FAMILIES:
        raise UserError(
            f"config.json has model_type {config.get('model_type')!r}. "
            f"meshloop implements {', '.join(FAMILIES)}."
        )
    return FAMILIES[config["model_type"]]


def architecture_of(config: HubConfig) -> Architecture:
    require(config, {"quantization_config": None})
    try:
        return family_of(config).read_config(config)
    except KeyError as key:
        raise UserError(f"config.json lacks {key}.") from None


def family_for(shape: Architecture, preferred: str | None = None) -> Family:
    """A family whose config can say `shape`. It may have further biases, which are then zero."""
    gaps = []
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != preferred):
        said = family.read_config(family.write_config(shape))
        if set(said.biases) >= set(shape.biases):
            said = dataclasses.replace(said, biases=shape.biases)
        lost = [name for name, value in vars(shape).items() if value != getattr(said, name)]
        if not lost:
            return family
        gaps.append((len(lost), family.model_type, lost))
    _, closest, lost = min(gaps)
    raise UserError(
        f"No Hugging Face family has this architecture. The closest, {closest}, "
        f"differs in: {', '.join(lost)}."
    )
