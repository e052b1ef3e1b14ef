"""Finds the overrides, of methods and of knobs, that nothing would use."""

from ..core import console
from ..core.errors import UserError, nearest
from .authored import authored_classes, names_read_by
from .experiment import Experiment

_OF_A_DECODER = ("block", "attention", "mlp")
_KNOBS_BEHIND = {
    "learning_rate_schedule": (
        "learning_rate",
        "schedule",
        "warmup_steps",
        "final_lr_fraction",
        "decay_steps",
    ),
    "gradient_transformation": ("optimizer", "beta1", "beta2", "weight_decay"),
}


# Each knob has no effect while the other has one of these values.
_SWITCHED_OFF_BY: dict[str, tuple[str, tuple[object, ...]]] = {
    "beta1": ("optimizer", ("adafactor",)),
    "beta2": ("optimizer", ("adafactor", "sgd")),
    "final_lr_fraction": ("schedule", ("constant",)),
    "warm_start_rules": ("warm_start_dir", (None,)),
    "calibration_files": ("kv_cache_dtype", ("auto", "float32", "bfloat16", "int8")),
    **dict.fromkeys(("lora_alpha", "lora_targets"), ("lora_rank", (0,))),
    **dict.fromkeys(
        ("rope_theta", "rope_factor", "rope_original_context"), ("positions", ("learned",))
    ),
    **dict.fromkeys(
        ("experts_per_token", "normalize_gates", "balance_loss_weight"), ("num_experts", (0,))
    ),
}


def warn_of_unused_knobs(experiment: Experiment) -> None:
    """They are no error, since one command may serve several settings, as in a sweep."""
    values, read = experiment.knob_values(), names_read_by(authored_classes(type(experiment)))
    for name in sorted(experiment.overridden() & (_SWITCHED_OFF_BY.keys() - read)):
        switch, off = _SWITCHED_OFF_BY[name]
        if switch in values and values[switch] in off:
            console.say_once(f"{name} has no effect with {switch}={values[switch]}.")


def refuse_unused(experiment: Experiment) -> None:
    kind = type(experiment)
    authored = authored_classes(kind)
    read = names_read_by(authored)
    known = {name for base in kind.__mro__ if base not in authored for name in vars(base)}
    methods = [name for name in known if name[0] != "_" and name not in kind.knobs()]
    prefixes = getattr(kind, "method_prefixes", ())
    for owner in authored:
        for name, item in vars(owner).items():
            if name.startswith(("_", *prefixes)) or name in known or not callable(item):
                continue
            if name in _OF_A_DECODER and name not in names_read_by(authored, without=name):
                raise UserError(
                    f"{owner.__name__}.{name} has no effect: only the experiments of the built-in "
                    "decoder, such as lm.Quickstart, have blocks."
                )
            is_defined_here = getattr(item, "__qualname__", "").startswith(f"{owner.__qualname__}.")
            guess = nearest(name, methods, cutoff=0.8)
            if name not in read and (guess or not is_defined_here):
                hint = f"Did you mean '{guess}'?" if guess else "Put layers into block(index)."
                raise UserError(f"{owner.__name__}.{name} has no effect: nothing reads it. {hint}")
    own = {name for owner in authored for name in vars(owner)}
    for name in own.intersection(_OF_A_DECODER, known):
        if "task" in own and not read & {"task", "blocks"}:
            raise UserError(
                f"{kind.__name__}.{name} has no effect: task() does not call super().task()."
            )
    for method in own & _KNOBS_BEHIND.keys() - read:
        for name in experiment.overridden().intersection(_KNOBS_BEHIND[method]) - read:
            raise UserError(f"{name} has no effect: {kind.__name__}.{method} does not read it.")
