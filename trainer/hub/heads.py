"""A sequence classifier's head and labels, in Hugging Face folders and PEFT adapters."""

import re
from collections.abc import Sequence

from ..core.errors import UserError
from ..models.families.common import HubConfig
from . import folder

LABELS = "labels.json"
"""Holds an adapter's `id2label`, for which PEFT's own files have no place."""
_CLASSIFIER = "ForSequenceClassification"


def labels_in(config: HubConfig) -> list[str]:
    """Those of a classifier's config.json. Any other model has none."""
    if not any(name.endswith(_CLASSIFIER) for name in config.get("architectures") or ()):
        return []
    return _names(config) or [f"LABEL_{n}" for n in range(config.get("num_labels", 2))]


def labels_of_adapter(name: str, count: int) -> list[str]:
    path = folder.find(name, (LABELS,)) / LABELS
    names = _names(folder.read_json(path)) if path.exists() else []
    return names or [f"LABEL_{n}" for n in range(count)]


def classifier_config(config: HubConfig, labels: Sequence[str], pad_id: int | None) -> HubConfig:
    """The config.json of a language model, changed into that of its classifier."""
    [name, *_] = config.get("architectures") or [""]
    kept = {key: x for key, x in config.items() if key not in ("num_labels", "problem_type")}
    return kept | {
        "architectures": [
            re.sub(f"(ForCausalLM|ForMaskedLM|(LMHead)?Model|{_CLASSIFIER})?$", "", name)
            + _CLASSIFIER
        ],
        **label_config(labels),
        "pad_token_id": pad_id,
    }


def label_config(labels: Sequence[str]) -> HubConfig:
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {name: number for number, name in enumerate(labels)},
    }


def _names(config: HubConfig) -> list[str]:
    if config.get("problem_type") == "multi_label_classification":
        raise UserError(
            "config.json sets problem_type to several labels for each text, which meshloop "
            "does not implement."
        )
    names = config.get("id2label") or {}
    try:
        return [str(names[str(number)]) for number in range(len(names))]
    except KeyError, TypeError:
        raise UserError("id2label must map each number from 0 on to a name.") from None
