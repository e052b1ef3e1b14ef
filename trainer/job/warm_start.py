"""Starts a new run from the weights of another job."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..core import console, trees
from ..core.errors import UserError
from ..kernels.quantized import is_quantized
from ..models import lora
from ..models.classifier import HEAD, Classifier, is_added
from .finder import CheckpointFinder
from .folder import Launch
from .session import Session, stored_name


def warm_start_source(experiment: Experiment, launch: Launch) -> Checkpoint | None:
    if not experiment.warm_start_dir:
        return None
    flags = {"restore_checkpoint_dir": experiment.warm_start_dir, "restore_checkpoint_step": None}
    return CheckpointFinder(dataclasses.replace(launch, **flags)).newest()  # type: ignore[arg-type]


def warm_weights(session: Session, source: Checkpoint) -> dict[str, Any]:
    is_alike = source.manifest.knobs.get("frozen_dtype", "auto") == session.task.frozen_dtype
    layout = session.layout if is_alike else session.float_layout
    experiment, wanted = session.experiment, trees.flatten(layout)
    skipped = {
        n
        for skip in experiment.warm_start_skip
        for n in trees.matching("warm_start_skip", skip, wanted)
    }
    ours, theirs = experiment.assets.values.get("tokenizer"), source.assets().get("tokenizer")
    if ours != theirs and {"embedding", "embedding.values"} & (wanted.keys() - skipped):
        raise UserError(
            f"The tokenizer does not match that of {source.path}. Use the same one, or start the "
            "embedding afresh with --fdl.warm_start_skip=[embedding]."
        )
    renamed: dict[str, str] = {}
    for pattern, replacement in experiment.warm_start_rules.items():
        for name in trees.matching("warm_start_rules", pattern, wanted):
            try:
                renamed.setdefault(name, re.sub(pattern, replacement, name))
            except re.error as error:
                raise UserError(f"warm_start_rules: '{replacement}': {error}.") from None
    names = {
        n: stored_name(source, renamed.get(n, n), experiment.use_ema)
        for n in wanted
        if n not in skipped
    }
    _require_its_adapters(session, source, names.values())
    is_classifier = isinstance(session.task.model, Classifier)
    for name, stored in list(names.items()):
        is_new_head = re.search(HEAD, name) and _has_other_labels(session, source)
        may_be_new = lora.is_adapter(name) or (is_classifier and is_added(name))
        if is_new_head or (may_be_new and stored not in source.manifest.arrays):
            del names[name]
        elif not source.holds(stored, wanted[name]):
            raise UserError(
                f"{name} needs {stored} of shape {list(wanted[name].shape)}, but {source.path} has "
                f"{source.manifest.arrays.get(stored, ['none'])[0]}. Rename it with "
                "warm_start_rules, or list it in warm_start_skip."
            )
    restored = source.restore({stored: wanted[name] for name, stored in names.items()})
    console.say(f"Warm start: {len(names)} of {len(wanted)} weights from {source.path}")
    # Two weights may come from one, and each needs a buffer of its own to be donated.
    found = trees.fill(layout, {name: restored[stored].copy() for name, stored in names.items()})
    weights = trees.flatten(found, is_quantized)
    return {name: x for name, x in weights.items() if name in names or f"{name}.values" in names}


def _has_other_labels(session: Session, source: Checkpoint) -> bool:
    if not isinstance(session.task.model, Classifier):
        return False
    ours, theirs = session.experiment.assets.values.get("labels"), source.assets().get("labels")
    return ours != theirs or "params.head" not in source.manifest.arrays


def _require_its_adapters(session: Session, source: Checkpoint, taken: Iterable[str]) -> None:
    """Refuses to drop or rescale the source's adapters, which hold all that it has learned."""
    experiment, knobs = session.experiment, source.manifest.knobs
    adapters = {
        name.removeprefix("params.")
        for name in source.manifest.arrays
        if name.startswith("params.") and lora.is_adapter(name)
    }
    for skip in experiment.warm_start_skip:
        adapters -= {name for name in adapters if re.search(skip, name)}
    lost = adapters - {name.partition(".")[2] for name in taken}

    def scale(of: Mapping[str, Any]) -> float:
        return (of.get("lora_alpha") or 0) / (of.get("lora_rank") or 1) or 1

    if lost or (adapters and scale(knobs) != scale(experiment.knob_values())):
        names = ("lora_rank", "lora_alpha", "lora_targets", "prefix_length")
        own = " ".join(f"{name}={knobs[name]}" for name in names if knobs.get(name))
        raise UserError(
            f"{source.path} has adapters, and this model would lose or rescale them. Give it "
            f"{own}, or merge them first with --mode=export."
        )
