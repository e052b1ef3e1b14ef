"""Published model families: each one's config and tensor names, in both directions."""

import dataclasses
import json
import pathlib
import tempfile

from ...core import imports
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


def resolve(config: HubConfig) -> HubConfig:
    """A config.json as Transformers reads it: in today's schema, with every default filled in."""
    family = family_of(config)
    with tempfile.TemporaryDirectory() as folder, imports.quiet_transformers():
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        try:
            read = imports.transformers().AutoConfig.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # Its validators raise many kinds.
            reason = " ".join(str(error).split())
            raise UserError(f"Transformers refuses config.json: {reason:.300}") from None
    resolved = json.loads(read.to_json_string(use_diff=False))
    return resolved | {"model_type": family.model_type, "_name_or_path": ""}


def architecture_of(resolved: HubConfig) -> Architecture:
    require(resolved, {"quantization_config": None})
    try:
        return family_of(resolved).read_config(resolved)
    except KeyError as key:
        raise UserError(f"config.json lacks {key}.") from None


def family_for(shape: Architecture, preferred: str | None = None) -> Family:
    """A family whose config can say `shape`. It may have further biases, which are then zero."""
    gaps = []
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != preferred):
        try:
            said = architecture_of(resolve(family.write(shape)))
        except UserError:  # As when its sizes must divide each other, and these do not.
            gaps.append((len(vars(shape)), family.model_type, ["its sizes"]))
            continue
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
