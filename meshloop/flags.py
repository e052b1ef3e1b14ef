"""The command line's flags, and the modes in which each has an effect."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from absl import flags

from .trainer.config.help import instead_of
from .trainer.core.errors import UserError, unknown

MODES = {
    "train": "train, or resume from the job's newest intact checkpoint",
    "eval": "evaluate every kept checkpoint, following a live trainer",
    "decode": "decode with every kept checkpoint, following a live trainer",
    "decode_once": "decode with one step: the named one, the best or the newest",
    "infer": "write what a model's method gives for each example",
    "export": "write a Hugging Face folder",
    "serve": "answer OpenAI's HTTP protocol",
    "inspect": "show knobs, weights, shardings and memory, for any mesh",
    "preview": "show each dataset's size, and its first rows as the model gets them",
    "status": "show a job's state, step, checkpoints and metrics",
    "compare": "show how the --jobs differ in knobs, metrics and curves",
    "verify": "check an experiment, and a job's checkpoints",
    "sweep": "search over knobs: --sweep.KNOB=[A,B] or --sweep.KNOB='log(LOW,HIGH)'",
    "launch": "run another mode as local processes, under Slurm or on Kubernetes",
    "list": "show the registered experiments",
}
LOOPS = ("train", "eval", "decode", "decode_once", "infer", "sweep")
_READERS = (
    "train",
    "eval",
    "decode",
    "decode_once",
    "infer",
    "export",
    "serve",
    "inspect",
    "preview",
)
_WITH_MODEL = tuple(mode for mode in MODES if mode not in ("list", "compare"))
_REPORTS = ("inspect", "preview", "status", "compare")
_TEXT, _BOOL, _INT = flags.DEFINE_string, flags.DEFINE_bool, flags.DEFINE_integer

# Name: (how absl reads it, the modes that use it, help).
_FLAGS: dict[str, tuple[Any, Sequence[str], str]] = {
    "mode": (_TEXT, tuple(MODES), "What to do; train by default."),
    "model": (_TEXT, _WITH_MODEL, "A registered experiment; by default the job's. Also --exp."),
    "module": (flags.DEFINE_multi_string, tuple(MODES), "A file or module with experiments."),
    "job_log_dir": (_TEXT, _WITH_MODEL, "The job folder; runs/<model> by default."),
    "restore_checkpoint_dir": (_TEXT, _READERS, "Read another job's checkpoints."),
    "restore_checkpoint_step": (_TEXT, _READERS, "The step to read: a number, best or latest."),
    "recompute": (_BOOL, ["eval", "decode", "decode_once", "infer"], "Ignore stored results."),
    "eval_on_test": (_BOOL, ["train"], "Evaluate while training."),
    "decode_during_train": (_BOOL, ["train"], "Decode while training."),
    "checkpoint_todelete_subdir": (_TEXT, ["train"], "Move old checkpoints here; delete none."),
    "allow_config_change": (_BOOL, ["train"], "Train on although the data, seed or model changed."),
    "method": (_TEXT, ["infer"], "The model's method; predict or score by default."),
    "output_format": (
        _TEXT,
        ["infer", *_REPORTS],
        "infer: jsonl or parquet. Reports: text or json.",
    ),
    "output_dir": (_TEXT, ["export", "compare"], "The folder to write."),
    "jobs": (_TEXT, ["compare"], "Job folders, with commas between them."),
    "export_adapter": (_BOOL, ["export"], "Write LoRA weights as a PEFT adapter, unmerged."),
    "export_dtype": (_TEXT, ["export"], "float32 (the default), bfloat16 or float16."),
    "host": (_TEXT, ["serve"], "The address to listen on; 127.0.0.1 by default."),
    "port": (_INT, ["serve"], "8000 by default; 0 takes a free one."),
    "follow_checkpoints": (_BOOL, ["serve"], "Swap in each new checkpoint of the job."),
    "accelerator": (_TEXT, ["inspect"], "Tell whether it fits this one, such as h100."),
    "num_devices": (_INT, ["inspect"], "The number of devices, for a mesh with a -1."),
    "compile": (_BOOL, ["inspect"], "Also compile the steps, for --accelerator if named."),
    "num_trials": (_INT, ["sweep"], "Let Optuna choose this many trials, instead of a grid."),
    "prune": (_BOOL, ["sweep"], "Stop trials that fall behind the median."),
    "cluster": (_TEXT, ["launch"], "A profile's name or file; local by default."),
    "launch_mode": (_TEXT, ["launch"], "The mode to launch; train by default."),
    "dry_run": (_BOOL, ["launch"], "Print what would be submitted, and stop."),
    "tfds_data_dir": (
        _TEXT,
        (*LOOPS, "verify", "preview"),
        "Where TensorFlow Datasets are prepared.",
    ),
    "jax_profiler_port": (_INT, LOOPS, "Start JAX's profiler server."),
    "server_addr": (_TEXT, LOOPS, "host:port of the first of several processes."),
    "num_hosts": (_INT, LOOPS, "The number of processes."),
    "host_idx": (_INT, LOOPS, "This process's number, from 0."),
    "multi_host_checkpointing": (_BOOL, LOOPS, "Accepted; there is one format."),
    "maybe_use_persistence_checkpointing": (_BOOL, LOOPS, "Accepted; there is one format."),
}


@dataclasses.dataclass(frozen=True)
class Command:
    """A parsed command line."""

    mode: str
    flags: dict[str, Any]
    """Only those that were given."""
    knobs: dict[str, str]
    runtime: dict[str, str]
    space: dict[str, str] = dataclasses.field(default_factory=dict)

    def arguments(self) -> list[str]:
        """A command line that parses to this."""
        found = [f"--mode={self.mode}"]
        for name, value in self.flags.items():
            items = value if isinstance(value, list) else [value]
            found += [f"--{name}" if item is True else f"--{name}={item}" for item in items]
        found += [f"--fdl.{name}={text}" for name, text in self.knobs.items()]
        found += [f"--sweep.{name}={text}" for name, text in self.space.items()]
        return found + [f"--runtime.{name}={text}" for name, text in self.runtime.items()]


def parse(arguments: Sequence[str]) -> Command:
    rest: list[str] = []
    dotted: dict[str, dict[str, str]] = {"fdl": {}, "runtime": {}, "sweep": {}}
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
        if advice := instead_of(knob):
            raise UserError(
                f"Unknown flag '--{error.flagname}'. {advice} Set knobs as --fdl.KNOB=VALUE."
            ) from None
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
    if (step := str(given.get("restore_checkpoint_step"))).isdecimal():
        given["restore_checkpoint_step"] = int(step)
    launched = given.get("launch_mode", "train") if mode == "launch" else mode
    if mode == "launch" and launched not in LOOPS:
        raise UserError(f"--launch_mode must be one of {', '.join(LOOPS)}, not {launched!r}.")
    if mode == "launch" and given.keys() & {"server_addr", "num_hosts", "host_idx"}:
        raise UserError("The launcher numbers the processes. Set --runtime.nodes instead.")
    for name in given:
        if not {mode, launched} & set(_FLAGS[name][1]):
            raise UserError(
                f"--{name} has no effect in --mode={mode}, only in: {', '.join(_FLAGS[name][1])}."
            )
    if mode in ("list", "status", "compare") and any(dotted.values()):
        raise UserError(f"--fdl, --runtime and --sweep settings have no effect in --mode={mode}.")
    if dotted["sweep"] and launched != "sweep":
        raise UserError("--sweep settings have an effect only in --mode=sweep.")
    reads_a_folder = mode in ("verify", "status") and "job_log_dir" in given and not dotted["fdl"]
    if mode in _WITH_MODEL and "model" not in given and not reads_a_folder:
        from .trainer.job.history import experiment_of

        given["model"] = experiment_of(
            given.get("job_log_dir"), given.get("restore_checkpoint_dir")
        )
    return Command(mode, given, dotted["fdl"], dotted["runtime"], dotted["sweep"])


def usage() -> str:
    lines = ["meshloop --mode=MODE --model=NAME [--fdl.KNOB=VALUE ...] [--runtime.KEY=VALUE ...]"]
    lines += ["", "Modes:", *(f"  {mode:13}{text}" for mode, text in MODES.items())]
    lines += ["", "Flags:", *(f"  --{name:37}{text}" for name, (_, _, text) in _FLAGS.items())]
    return "\n".join(
        [*lines, "", "With --model=NAME, --help lists that experiment's knobs instead."]
    )
