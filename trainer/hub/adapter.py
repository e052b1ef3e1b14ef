"""Reads a PEFT adapter as meshloop's own LoRA weights, which stay apart from the base model's."""

import dataclasses
import functools
import math
import os
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core import trees
from ..core.errors import UserError
from ..models.families.common import Family, Tensor
from . import folder, heads

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_READ |= {"base_model_name_or_path", "trainable_token_indices"}
# The tensors show what these did, or they bear on training in PEFT alone.
_WITHOUT_EFFECT = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_WITHOUT_EFFECT |= {"fan_in_fan_out", "lora_dropout", "inference_mode", "auto_mapping"}
_WITHOUT_EFFECT |= {"peft_version", "megatron_core", "qalora_group_size", "runtime_config"}
_WITHOUT_EFFECT |= {"ensure_weight_tying", "eva_config"}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", "SEQ_CLS"),
    "bias": ("none",),
    "revision": ("main",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # Others change the base model.
}
ROWS = ".token_adapter.trainable_tokens_delta"


def read_config(name: str) -> dict[str, Any] | None:
    """None if `name` is no adapter. Refuses every setting that is not implemented."""
    root = folder.find(name)
    if not (root / CONFIG).exists():
        return None
    config = folder.read_json(root / CONFIG)
    for key, value in ({"peft_type": "(nothing)"} | config).items():
        is_known = value in _ALLOWED[key] if key in _ALLOWED else key in _READ | _WITHOUT_EFFECT
        if key == "modules_to_save" and config.get("task_type") == "SEQ_CLS":
            is_known = True  # PEFT lists every name of a head. Any other tensor is refused later.
        if value and not is_known:
            raise UserError(
                f"{root / CONFIG} sets {key} to {value!r:.80}, which meshloop does not implement."
            )
    base = str(config.get("base_model_name_or_path") or "")
    if (root / "config.json").exists() and any(root.glob("model*.safetensors")):
        base = name
    elif not base:
        raise UserError(f"{root / CONFIG} does not name its base_model_name_or_path.")
    elif local := next(
        (x / base for x in (pathlib.Path(), root, root.parent) if (x / base).is_dir()), None
    ):
        base = os.path.abspath(local)
    elif os.path.isabs(base):
        raise UserError(
            f"The adapter's base model, {base}, is not here. Correct base_model_name_or_path in "
            f"{root / CONFIG}."
        )
    return config | {"base_model_name_or_path": base}


@dataclasses.dataclass(frozen=True)
class Adapter:
    """An adapter's name or folder, and its settings."""

    name: str
    config: Mapping[str, Any]
    family: Family
    """That of its base model."""

    @property
    def path(self) -> pathlib.Path:
        path = folder.find(self.name, (WEIGHTS,)) / WEIGHTS
        if not path.exists():
            raise UserError(f"{self.name} has no {WEIGHTS}. meshloop reads no pickled weights.")
        return path

    @property
    def tokens(self) -> list[int]:
        """Those whose rows of the tables it holds."""
        given = self.config.get("trainable_token_indices") or []
        first, *others = given.values() if isinstance(given, dict) else [given]
        if any(other != first for other in others):
            raise UserError(
                f"{self.name}: meshloop takes only the same trainable_token_indices for each table."
            )
        return list(first)

    @functools.cached_property
    def labels(self) -> list[str]:
        """Those of a classifier's adapter, which holds the whole head."""
        if self.config.get("task_type") != "SEQ_CLS":
            return []
        if (head := self._read().get(self.family.classifier[0].name)) is None:
            raise UserError(f"The adapter {self.name} is a classifier's, but has no head.")
        return heads.labels_of_adapter(self.name, len(head))

    def head(self, wanted: Mapping[str, Any], with_classifier: bool) -> dict[str, np.ndarray]:
        """A classifier's own weights. The pooler may be left to the base model."""
        if not self.labels:
            return {}
        stored, family = self._read(), self.family
        tensors = [t for t in family.pooler if t.name in stored]
        for tensor in (tensors := [*tensors, *family.classifier * with_classifier]):
            if np.shape(stored.get(tensor.name, 0)) != wanted[tensor.weights[0]].shape:
                raise UserError(f"The head of the adapter {self.name} does not fit its labels.")
        return {tensor.weights[0]: stored[tensor.name] for tensor in tensors}

    def summary(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """The decoder's settings under which it has a place for each of the adapter's matrices."""
        pairs = self._pairs(tensors, self._read())
        rank = max(len(down) for down, _, _ in pairs.values())
        targets = sorted({module.rpartition(".")[2] for module in pairs})
        scale = max(scale for down, _, scale in pairs.values() if len(down) == rank)
        return {"lora_rank": rank, "lora_alpha": scale * rank, "lora_targets": targets}

    def load(
        self, tensors: Sequence[Tensor], wanted: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The LoRA weights, and for each table its rows for `tokens`. A matrix of a lower rank is
        filled up with zeros, and one with another scale has that multiplied in."""
        stored, summary, weights = self._read(), self.summary(tensors), {}
        rank = summary["lora_rank"]
        for module, (down, up, scale) in self._pairs(tensors, stored, wanted).items():
            spare = 0, rank - len(down)
            weights[f"{module}.lora_a"] = np.pad(down, (spare, (0, 0)))
            weights[f"{module}.lora_b"] = np.pad(
                up * (scale * rank / summary["lora_alpha"]), ((0, 0), spare)
            )
        if misfits := [
            n for n, x in weights.items() if n not in wanted or wanted[n].shape != x.shape
        ]:
            raise UserError(
                f"The adapter {self.name} does not fit its base model in {trees.some(misfits)}."
            )
        tables = {t.weights[0]: t.name.removesuffix(".weight") + ROWS for t in tensors}
        return weights, {
            ours: stored[theirs] for ours, theirs in tables.items() if theirs in stored
        }

    def _read(self) -> dict[str, np.ndarray]:
        with folder.open_weights(self.path) as file:
            return {
                self.family.tensor_name(name.removeprefix("base_model.model.")): (
                    file.get_tensor(name).astype(np.float32)
                )
                for name in file.keys()  # noqa: SIM118
            }

    def _pairs(
        self, tensors: Sequence[Tensor], stored: dict[str, np.ndarray], wanted: Any = None
    ) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
        """For each of our modules: A, B and their scale. Weights that the family fuses share A,
        and given the `wanted` shapes, each has its own rows of B."""
        whole = (*self.family.classifier, *self.family.pooler) if self.labels else ()
        pairs, unused = {}, set(stored) - {tensor.name for tensor in whole}
        for tensor in tensors:
            theirs = tensor.name.removesuffix(".weight")
            names = f"{theirs}.lora_A.weight", f"{theirs}.lora_B.weight"
            if tensor.weights[0].endswith("embedding") and self.tokens:
                unused.discard(theirs + ROWS)
            is_adaptable = re.fullmatch(r"layer_.*\.kernel", tensor.weights[0])
            if not (is_adaptable and stored.keys() >= set(names)):
                continue
            unused -= set(names)
            down, up = stored[names[0]], stored[names[1]]
            alpha = self._setting("lora_alpha", "alpha_pattern", theirs)
            if not down.ndim == up.ndim == 2 or not len(down) == up.shape[1] == self._setting(
                "r", "rank_pattern", theirs
            ):
                raise UserError(
                    f"{self.name}: {names[0]} does not have the rank that {CONFIG} says."
                )
            scale = alpha / (math.sqrt(len(down)) if self.config.get("use_rslora") else len(down))
            parts = [up] * len(tensor.weights)
            has_shapes = wanted and all(name in wanted for name in tensor.weights)
            if has_shapes and len(up) == sum(tensor.sizes(wanted)):
                parts = [up[outputs] for outputs in tensor.outputs(wanted)]
            for ours, part in zip(tensor.weights, parts, strict=True):
                pairs[ours.removesuffix(".kernel")] = down, part, scale
        if unused or not pairs:
            raise UserError(
                "meshloop takes adapters on the linear layers of blocks, but for experts. "
                f"{self.name} has {trees.some(sorted(unused)) or 'none'}."
            )
        return pairs

    def _setting(self, key: str, exceptions: str, module: str) -> Any:
        patterns = self.config.get(exceptions) or {}
        renamed = (pair for pair in self.family.renamed if module.startswith(pair[1]))
        names = [module, module.removeprefix(self.family.base_prefix)]
        names += [theirs + module.removeprefix(ours) for theirs, ours in renamed]
        found = (
            value
            for pattern, value in patterns.items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
        )
        return next(found, self.config.get(key, 8))
