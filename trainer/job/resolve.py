"""Resolves an experiment's knobs from its class, a checkpoint and this command."""

import json
from typing import Any

from ..checkpoints.format import ASSETS, Manifest
from ..checkpoints.reader import Checkpoint
from ..config.build import build
from ..config.experiment import Experiment
from ..config.knobs import Role
from ..core import console, files
from ..core.errors import UserError
from ..core.protocols import Assets
from ..kernels import target

_TOKENIZER_KNOBS = ("tokenizer", "add_bos", "chat_template", "add_tokens")


def resolve(
    experiment: Experiment,
    checkpoint: Checkpoint | None,
    *,
    training: bool,
    latest: Manifest | None = None,
    warm_source: Checkpoint | None = None,
) -> Experiment:
    """A frozen copy with all that it takes from a checkpoint, and with no `auto` left.

    What defines the weights always comes from the checkpoint itself. The user's other overrides
    come from `latest`, the job's newest manifest, if that is given.
    """
    resolved = experiment.with_knobs()
    if checkpoint:
        _inherit(resolved, checkpoint, training, latest)
        if not training:
            _refuse_trained_rows(resolved, checkpoint)
    elif warm_source:
        _take_tokenizer(resolved, warm_source)
    for name, knob in resolved.knobs().items():
        if Role.DTYPE in knob.roles and getattr(resolved, name) == "auto":
            dtype = target.resolve_dtype("auto")
            may_narrow = training or dtype == "float32" or _is_stored_narrow(resolved)
            resolved.inherit(name, dtype if may_narrow else "float32")
    return resolved.frozen()


def _refuse_trained_rows(experiment: Experiment, checkpoint: Checkpoint) -> None:
    """A larger share of the same files holds rows that these weights were trained on."""
    if "eval_fraction" not in experiment.overridden() or not checkpoint.step:
        return
    asked = experiment.knob_values()["eval_fraction"]
    most = checkpoint.manifest.knobs.get("eval_fraction") or 0
    if (asked or 0) > most and _agree(experiment, checkpoint, "train_files"):
        raise UserError(
            f"eval_fraction={asked} would take in rows that {checkpoint.path} was trained on, "
            f"since its job held out {most or 'none'}. Leave it out, or name eval_files."
        )


def _is_stored_narrow(experiment: Experiment) -> bool:
    """Outside training, only weights stored in bfloat16 run in it by default, since rounding the
    others would change results."""
    source = build(getattr(experiment.task(), "pretrained", None))
    return bool(source) and source.is_bfloat16()


def _take_tokenizer(experiment: Experiment, source: Checkpoint) -> None:
    """A warm start keeps its source's vocabulary, if it has the same kind of tokenizer."""
    assets = source.assets()
    if "tokenizer" in assets and _agree(experiment, source, *_TOKENIZER_KNOBS, "pretrained"):
        experiment.use_assets(Assets({"tokenizer": assets["tokenizer"]}))


def _inherit(
    experiment: Experiment, checkpoint: Checkpoint, training: bool, latest: Manifest | None
) -> None:
    own, latest = experiment.overridden(), latest or checkpoint.manifest
    same_experiment = latest.experiment.split(".")[-1] == type(experiment).__name__
    for name, knob in experiment.knobs().items():
        manifest = checkpoint.manifest if knob.roles & {Role.WEIGHTS, Role.DTYPE} else latest
        if name not in manifest.knobs or Role.LOCAL in knob.roles:
            continue
        stored, wanted = manifest.knobs[name], getattr(experiment, name)
        if Role.DTYPE in knob.roles and not training:
            if name not in own or wanted == "auto":
                # Older checkpoints do not say what `auto` meant, and float32 loses nothing.
                experiment.inherit(name, "float32" if stored == "auto" else stored)
        elif as_stored(wanted) == stored:
            continue
        elif Role.WEIGHTS in knob.roles:
            # To train another experiment here is to ask for that experiment's architecture.
            if training and (name in own or not (same_experiment or name in manifest.overridden)):
                continue
            if name in own and as_stored(wanted) != latest.knobs.get(name):
                raise UserError(
                    f"{name} is {stored!r} in {checkpoint.path}, so it cannot be {wanted!r} here. "
                    "Leave it out: what defines the weights comes from the checkpoint."
                )
            if name in own or name not in manifest.overridden:
                console.say(
                    f"{name}: using the checkpoint's {stored!r}, not the experiment's {wanted!r}."
                )
            experiment.inherit(name, stored)
        elif name not in own and (Role.KEPT in knob.roles or name in manifest.overridden):
            experiment.inherit(name, stored)
    assets = checkpoint.assets()
    if not _agree(experiment, checkpoint, *_TOKENIZER_KNOBS):
        assets.pop("tokenizer", None)  # Training with --allow_config_change asks for another.
    experiment.use_assets(Assets(assets, is_restored=True))


def _agree(experiment: Experiment, checkpoint: Checkpoint, *names: str) -> bool:
    """A knob that one of the two lacks counts as unset."""
    pairs = ((getattr(experiment, n, None), checkpoint.manifest.knobs.get(n)) for n in names)
    return all(
        ours == theirs or (ours in (None, []) and theirs in (None, [])) for ours, theirs in pairs
    )


def model_digest(experiment: Experiment, checkpoint: Checkpoint) -> str:
    """Checkpoints with the same digest hold weights of one model."""
    manifest, roles = checkpoint.manifest, {Role.WEIGHTS, Role.DTYPE}
    names = [name for name, knob in experiment.knobs().items() if knob.roles & roles]
    return files.digest(list(map(manifest.knobs.get, names)), manifest.checksums.get(ASSETS))


def changed_knobs(experiment: Experiment, checkpoint: Checkpoint, *roles: Role) -> list[str]:
    """The knobs, of any of `roles` if given, that differ from the checkpoint's."""
    stored = checkpoint.manifest.knobs
    return [
        name
        for name, knob in experiment.knobs().items()
        if name in stored
        and (not roles or knob.roles & set(roles))
        and as_stored(getattr(experiment, name)) != stored[name]
        and not (Role.DTYPE in knob.roles and "auto" in (stored[name], getattr(experiment, name)))
    ]


def changes(experiment: Experiment, checkpoint: Checkpoint, *roles: Role) -> list[str]:
    """A phrase for each of `changed_knobs`, with its old and its new value."""
    return [
        f"{name} was {checkpoint.manifest.knobs[name]!r} and is now {getattr(experiment, name)!r}"
        for name in changed_knobs(experiment, checkpoint, *roles)
    ]


def refuse_changes(checkpoint: Checkpoint, found: list[str]) -> None:
    if found:
        raise UserError(
            f"This would not be the run that saved {checkpoint.path}: {'; '.join(found)}.\n"
            "Start a new run in another --job_log_dir, or add --allow_config_change if you mean to "
            "go on from these weights."
        )


def as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr))
