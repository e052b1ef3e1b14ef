"""The registered families, and which of them a config or a model belongs to."""

import dataclasses
import json
import pathlib
import tempfile
from typing import Any

import fiddle as fdl

from ...core import imports
from ...core.errors import UserError
from ..config import Architecture
from ..transformer import Transformer
from .common import Family, HubConfig

_families: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    """Makes `hf.Pretrained` and `hf.Finetune` take models of that `model_type`, and export them.
    It replaces an earlier family of the same type."""
    if not isinstance(family, Family):
        raise UserError(f"register_family takes a meshloop.families.Family, not {family!r:.60}.")
    _families[family.model_type] = family
    return family


def get_family(model_type: str | None) -> Family:
    if model_type not in _families:
        raise UserError(
            f"config.json has model_type {model_type!r}. meshloop implements "
            f"{', '.join(_families)}; meshloop.register_family adds another."
        )
    return _families[model_type]


def resolve(config: HubConfig) -> HubConfig:
    """A config.json as Transformers reads it: in today's schema, with every default filled in.
    That of a type which Transformers does not know stays as it is."""
    family, library = get_family(config.get("model_type")), imports.transformers()
    if family.model_type not in library.CONFIG_MAPPING:
        return config
    with tempfile.TemporaryDirectory() as folder, imports.quiet_transformers():
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        try:
            read = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise many kinds.
            reason = " ".join(str(error).split())
            raise UserError(f"Transformers refuses config.json: {reason:.300}") from None
    resolved = json.loads(read.to_json_string(use_diff=False))
    resolved |= {key: config[key] for key in family.written_keys if key in config}
    return resolved | {"model_type": family.model_type, "_name_or_path": ""}


def architecture_of(resolved: HubConfig) -> Architecture:
    try:
        return get_family(resolved.get("model_type")).read_config(resolved)
    except KeyError as key:
        raise UserError(f"config.json lacks {key}.") from None


def express(model: Transformer, original: HubConfig) -> tuple[Family, HubConfig]:
    """A family and a config that give exactly this model, but for biases that are then zero.
    `original` is the config that the model came from, if any."""
    gaps: list[Any] = []
    for family in sorted(
        _families.values(), key=lambda f: f.model_type != original.get("model_type")
    ):
        config = family.config_for(model.config.architecture, original)
        if config is None:
            continue
        try:
            lost = _differences(model, family, architecture_of(resolve(config)))
        except UserError:  # As when its sizes must divide each other, and these do not.
            continue
        if not lost:
            return family, config
        # A family with the same settings is closer than one with other settings.
        distance = len(set(lost) & vars(model.config.architecture).keys()), len(lost), len(gaps)
        told = f" The closest, {family.model_type}, differs in: {', '.join(lost[:8])}."
        gaps.append((*distance, told))
    raise UserError(f"No Hugging Face family has this architecture.{min(gaps, default=[''])[-1]}")


def _differences(model: Transformer, family: Family, said: Architecture) -> list[str]:
    arch = model.config.architecture
    if set(said.biases) >= set(arch.biases):
        said = dataclasses.replace(said, biases=arch.biases)
    ours, theirs = vars(arch), vars(said)
    lost = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    for index, block in enumerate(() if lost else model.config.blocks):
        if block != fdl.build(family.block_config(said, index)):
            lost.append(f"block {index}")
    return lost + [f"the class {type(model).__name__}"] * (type(model) is not family.decoder)
