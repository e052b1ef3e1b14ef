"""The command line's flags, and the modes in which each has an effect."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from absl import flags

from .trainer.core.errors import UserError, unknown

MODES = {
    "train": "train, or resume from the job's newest intact checkpoint",
    "eval": "evaluate every kept checkpoint, following a live trainer",
    "decode": "decode with every kept checkpoint, following a live trainer",
    "decode_once": "decode with the newest checkpoint, or the named step",
    "export": "write a Hugging Face folder",
    "list": "show the registered experiments",
}
_LOOPS = ("train", "eval", "decode", "decode_once")
_WITH_MODEL = (*_LOOPS, "export")

# Name: (how absl reads it, the modes that use it, help).
_FLAGS: dict[str, tuple[Any, Sequence[str], str]] = {
    "mode": (flags.DEFINE_string, tuple(MODES), "What to do; train by default."),
    "model": (flags.DEFINE_string, _WITH_MODEL, "A registered experiment. --exp means the same."),
    "module": (
        flags.DEFINE_multi_string,
        tuple(MODES),
        "A file or module that registers experiments.",
    ),
    "job_log_dir": (flags.DEFINE_string, _WITH_MODEL, "The job folder; runs/<model> by default."),
    "restore_checkpoint_dir": (flags.DEFINE_string, _WITH_MODEL, "Read another job's checkpoints."),
    "restore_checkpoint_step": (
        flags.DEFINE_integer,
        _WITH_MODEL,
        "Read this step, not the newest.",
    ),
    "eval_on_test": (flags.DEFINE_bool, ["train"], "Evaluate while training."),
    "decode_during_train": (flags.DEFINE_bool, ["train"], "Decode while training."),
    "checkpoint_todelete_subdir": (
        flags.DEFINE_string,
        ["train"],
        "Move old checkpoints here; delete none.",
    ),
    "allow_config_change": (
        flags.DEFINE_bool,
        ["train"],
        "Train on although the data, seed or model changed.",
    ),
    "output_dir": (flags.DEFINE_string, ["export"], "The folder to write."),
    "export_adapter": (
        flags.DEFINE_bool,
        ["export"],
        "Write LoRA weights as a PEFT adapter, unmerged.",
    ),
    "export_dtype": (
        flags.DEFINE_string,
        ["export"],
        "float32 (the default), bfloat16 or float16.",
    ),
    "tfds_data_dir": (flags.DEFINE_string, _LOOPS, "Where TensorFlow Datasets are prepared."),
    "jax_profiler_port": (flags.DEFINE_integer, _LOOPS, "Start JAX's profiler server."),
    "server_addr": (flags.DEFINE_string, _LOOPS, "host:port of the first of several processes."),
    "num_hosts": (flags.DEFINE_integer, _LOOPS, "The number of processes."),
    "host_idx": (flags.DEFINE_integer, _LOOPS, "This process's number, from 0."),
    "multi_host_checkpointing": (flags.DEFINE_bool, _LOOPS, "Accepted; there is one format."),
    "maybe_use_persistence_checkpointing": (
        flags.DEFINE_bool,
        _LOOPS,
        "Accepted; there is one format.",
    ),
}


@dataclasses.dataclass(frozen=True)
class Command:
    mode: str
    flags: dict[str, Any]
    """Only those that were given."""
    knobs: dict[str, str]
    runtime: dict[str, str]


def parse(arguments: Sequence[str]) -> Command:
    rest: list[str] = []
    dotted: dict[str, dict[str, str]] = {"fdl": {}, "runtime": {}}
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.lstrip("-").partition("=")
        group, dot, key = name.partition(".")
        if not (argument.startswith("-") and dot and group in dotted):
            rest.append(argument)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value: {argument}=VALUE.")
        dotted[group][key] = value

    values = flags.FlagValues()
    for name, (define, _, text) in _FLAGS.items():
        define(name, None, text, flag_values=values)
    flags.DEFINE_alias("exp", "model", flag_values=values)
    try:
        positional = values(["meshloop", *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        knob = error.flagname.rpartition(".")[2]
        hint = f"To set a knob, write --fdl.{knob}=VALUE. --help lists the flags."
        raise unknown(
            "flag", f"--{error.flagname}", [f"--{name}" for name in _FLAGS], hint
        ) from None
    except flags.Error as error:
        raise UserError(str(error)) from None
    if positional:
        raise UserError(f"Unexpected argument '{positional[0]}'. Flags look like --mode=train.")

    given = {name: values[name].value for name in _FLAGS if values[name].value is not None}
    mode: Any = given.pop("mode", "train")
    if mode not in MODES:
        raise unknown("mode", mode, MODES, f"The modes are {', '.join(MODES)}.")
    given = {name: value for name, value in given.items() if value is not False}
    for name in given:
        if mode not in _FLAGS[name][1]:
            raise UserError(
                f"--{name} has no effect in --mode={mode}, only in: {', '.join(_FLAGS[name][1])}."
            )
    if mode == "list" and any(dotted.values()):
        raise UserError("--fdl and --runtime settings have no effect in --mode=list.")
    if mode != "list" and "model" not in given:
        raise UserError(
            "Name an experiment, as in --model=lm.Quickstart. --mode=list shows them all."
        )
    return Command(mode, given, dotted["fdl"], dotted["runtime"])


def usage() -> str:
    lines = ["meshloop --mode=MODE --model=NAME [--fdl.KNOB=VALUE ...] [--runtime.KEY=VALUE ...]"]
    lines += ["", "Modes:", *(f"  {mode:13}{text}" for mode, text in MODES.items())]
    lines += ["", "Flags:", *(f"  --{name:37}{text}" for name, (_, _, text) in _FLAGS.items())]
    return "\n".join(
        [*lines, "", "With --model=NAME, --help lists that experiment's knobs instead."]
    )
