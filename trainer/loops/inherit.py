"""How the knobs stored in a checkpoint meet those of the experiment and of this command."""

import json
from collections.abc import Callable
from typing import Any

from ..checkpoints.format import ASSETS, Manifest
from ..checkpoints.reader import Checkpoint
from ..core import console, files, hardware
from ..core.contracts import Assets
from ..core.errors import UserError
from ..core.knobs import Role
from .experiment import Experiment

TOKENIZER_KNOBS = ("tokenizer", "add_bos")


def inherit(
    experiment: Experiment, checkpoint: Checkpoint, training: bool, latest: Manifest | None = None
) -> set[str]:
    """Sets the experiment's knobs and assets from the checkpoint. Returns the names of the knobs
    that the user has set, now or before.

    What defines the weights always comes from the checkpoint itself. The user's other overrides
    come from `latest`, the job's newest manifest, if that is given.
    """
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
    assets, knobs = checkpoint.assets(), experiment.knob_values()
    stored = checkpoint.manifest.knobs
    if any(knobs[name] != stored.get(name) for name in TOKENIZER_KNOBS if name in knobs):
        assets.pop("tokenizer", None)  # Training with --allow_config_change asks for another.
    experiment.use_assets(Assets(assets, is_restored=True))
    return own | (set(latest.overridden) & experiment.knobs().keys())


def model_digest(experiment: Experiment, checkpoint: Checkpoint) -> str:
    """Checkpoints with the same digest hold weights of one model."""
    manifest, roles = checkpoint.manifest, {Role.WEIGHTS, Role.DTYPE}
    names = [name for name, knob in experiment.knobs().items() if knob.roles & roles]
    return files.digest(list(map(manifest.knobs.get, names)), manifest.checksums.get(ASSETS))


def settle_dtype(experiment: Experiment, may_narrow: Callable[[], bool] = lambda: True) -> None:
    """Replaces `auto` by what it means here, so that checkpoints and receipts record that."""
    for name, knob in experiment.knobs().items():
        if Role.DTYPE in knob.roles and getattr(experiment, name) == "auto":
            dtype = hardware.resolve_dtype("auto")
            experiment.inherit(name, dtype if dtype == "float32" or may_narrow() else "float32")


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
    """The same, in words."""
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
