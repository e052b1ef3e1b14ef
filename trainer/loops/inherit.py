"""How the knobs stored in a checkpoint meet those of the experiment and of this command."""

import json
from typing import Any

from ..checkpoints.reader import Checkpoint
from ..core import console
from ..core.contracts import Assets
from ..core.errors import UserError
from ..core.knobs import Role
from .experiment import Experiment

TOKENIZER_KNOBS = ("tokenizer", "add_bos")


def inherit(experiment: Experiment, checkpoint: Checkpoint, training: bool) -> set[str]:
    """Sets the experiment's knobs and assets from the checkpoint. Returns the names of the knobs
    that the user has set, now or before."""
    manifest, own = checkpoint.manifest, experiment.overridden()
    same_experiment = manifest.experiment.split(".")[-1] == type(experiment).__name__
    for name, knob in experiment.knobs().items():
        if name not in manifest.knobs or Role.LOCAL in knob.roles:
            continue
        stored, wanted = manifest.knobs[name], getattr(experiment, name)
        if Role.WEIGHTS in knob.roles and as_stored(wanted) != stored:
            # To train another experiment here is to ask for that experiment's architecture.
            asked = name in own or (
                training and not same_experiment and name not in manifest.overridden
            )
            if asked and not training:
                raise UserError(
                    f"{name} is {stored!r} in {checkpoint.path}, so it cannot be {wanted!r} here. "
                    "Leave it out: what defines the weights comes from the checkpoint."
                )
            if asked:
                continue
            if name not in manifest.overridden:
                console.say(
                    f"{name}: using the checkpoint's {stored!r}, not the experiment's {wanted!r}."
                )
        from_checkpoint = knob.roles & {Role.WEIGHTS, Role.KEPT} or name in manifest.overridden
        if from_checkpoint and name not in own and as_stored(wanted) != stored:
            experiment.inherit(name, stored)
    assets = checkpoint.assets()
    knobs = experiment.knob_values()
    if any(
        knobs.get(name) != manifest.knobs.get(name) for name in TOKENIZER_KNOBS if name in knobs
    ):
        assets.pop("tokenizer", None)  # Training with --allow_config_change asks for another.
    experiment.use_assets(Assets(assets))
    return own | (set(manifest.overridden) & experiment.knobs().keys())


def changes(experiment: Experiment, checkpoint: Checkpoint, *roles: Role) -> list[str]:
    """The knobs, of any of `roles` if given, that differ from the checkpoint's, in words."""
    stored = checkpoint.manifest.knobs
    return [
        f"{name} was {stored[name]!r} and is now {getattr(experiment, name)!r}"
        for name, knob in experiment.knobs().items()
        if name in stored
        and (not roles or knob.roles & set(roles))
        and as_stored(getattr(experiment, name)) != stored[name]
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
