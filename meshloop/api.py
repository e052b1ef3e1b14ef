"""The modes as Python functions. The command line calls these too."""

import collections
import copy
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from . import registry
from .trainer.backends import processes, startup
from .trainer.core import console, values
from .trainer.core.contracts import Assets, Record
from .trainer.core.errors import UserError, unknown
from .trainer.core.runtime import make_runtime
from .trainer.inference.generator import ROW_SETTINGS
from .trainer.loops import decode as decoding
from .trainer.loops import evaluate as evaluation
from .trainer.loops import export as exporting
from .trainer.loops import follow, train
from .trainer.loops.experiment import Experiment
from .trainer.loops.job import Job, Launch

Model = str | Experiment | type[Experiment]
Folder = str | os.PathLike[str] | None

_SHARED_FLAGS = (
    "restore_checkpoint_dir",
    "restore_checkpoint_step",
    "tfds_data_dir",
    "jax_profiler_port",
    "server_addr",
    "num_hosts",
    "host_idx",
    "runtime",
    "started_at",
)
_TRAIN_FLAGS = (
    "eval_on_test",
    "decode_during_train",
    "checkpoint_todelete_subdir",
    "allow_config_change",
)
_FORMAT_FLAGS = ("multi_host_checkpointing", "maybe_use_persistence_checkpointing")


def train_and_evaluate(model: Model, job_log_dir: Folder = None, **flags: Any) -> Record:
    """Trains, or resumes. Returns the last step's metrics."""
    return train.train_and_evaluate(*_launch(model, job_log_dir, flags, _TRAIN_FLAGS))


def evaluate(model: Model, job_log_dir: Folder = None, **flags: Any) -> dict[str, list[Record]]:
    """Evaluates every kept checkpoint. Returns each dataset's metrics, a row for each step."""
    return follow.run_passes(
        *_launch(model, job_log_dir, flags), "eval", evaluation.evaluations, once=False
    )


def decode(
    model: Model, job_log_dir: Folder = None, *, once: bool = False, **flags: Any
) -> dict[str, list[Record]]:
    """Decodes with every kept checkpoint or, with `once`, the newest."""
    return follow.run_passes(
        *_launch(model, job_log_dir, flags), "decode", decoding.decodings, once
    )


def export(
    model: Model,
    job_log_dir: Folder = None,
    *,
    output_dir: Folder = None,
    export_adapter: bool = False,
    export_dtype: str = "float32",
    **flags: Any,
) -> None:
    """Writes the newest checkpoint, or the named step, as a Hugging Face folder."""
    if not output_dir:
        raise UserError("Export needs --output_dir.")
    values.check("export_dtype", export_dtype, Literal["float32", "bfloat16", "float16"])
    exporting.export(
        *_launch(model, job_log_dir, flags), os.fspath(output_dir), export_adapter, export_dtype
    )


class Predictor:
    """Generates text from a job's newest checkpoint, or from pretrained weights.

    Keywords that are not flags set knobs: `Predictor("hf.Pretrained", pretrained="gpt2")`. The
    methods take any sampling knob, and `seed`, as keywords. Use one from one thread at a time.
    """

    def __init__(self, model: Model, job_log_dir: Folder = None, **flags_and_knobs: Any) -> None:
        flags = {
            name: flags_and_knobs.pop(name) for name in _SHARED_FLAGS if name in flags_and_knobs
        }
        experiment, launch = _launch(model, job_log_dir, flags)
        for name, value in flags_and_knobs.items():
            setattr(experiment, name, value)
        session, weights = follow.open_weights(experiment, launch)
        self.generator = decoding.make_generator(session, weights.params)
        self._numbers = itertools.count()

    def predict(self, texts: Iterable[Any], **settings: Any) -> list[str]:
        """The continuation of each prompt. Raises if one is refused."""
        results = list(self.generate(texts, **settings))
        for number, result in enumerate(results):
            if "error" in result:
                raise UserError(f"Prompt {number}: {result['error']}")
        return [result["text"] for result in results]

    def generate(self, prompts: Iterable[Any], **settings: Any) -> Iterator[Record]:
        """A whole result for each prompt, in order: `text`, `tokens`, `finish_reason` and so on.

        A prompt is text, token ids, a list of messages, or a row as in `decode_files`.
        """
        if isinstance(prompts, str | dict):
            raise UserError("Pass a list of prompts, even of one.")
        return self.generator.run(
            (next(self._numbers), _row(prompt, settings)) for prompt in prompts
        )

    def stream(self, text: Any, **settings: Any) -> Iterator[str]:
        """The continuation of one prompt, piece by piece. Closing the iterator cancels it."""
        pieces: collections.deque[str] = collections.deque()
        answer = self.generator.start(next(self._numbers), _row(text, settings), pieces.append)
        try:
            while pieces or answer.result is None:
                if pieces:
                    yield pieces.popleft()
                else:
                    self.generator.step()
        finally:
            answer.cancel()
        if "error" in answer.result:
            raise UserError(answer.result["error"])


def _row(prompt: Any, settings: Mapping[str, Any]) -> Record:
    if not isinstance(prompt, dict):
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        prompt = {"messages" if is_chat else "prompt": prompt}
    row, known = {**settings, **prompt}, ("prompt", "messages", "id", *ROW_SETTINGS)
    for name in row.keys() - set(known):
        raise unknown("sampling setting", name, known)
    if not row.keys() & {"prompt", "messages"}:
        raise UserError(f"A row needs a prompt or messages; this one has {sorted(row)}.")
    return row


def _launch(
    model: Model, job_log_dir: Folder, flags: dict[str, Any], own_flags: tuple[str, ...] = ()
) -> tuple[Experiment, Launch]:
    """Readies this process, and gives the loops an experiment of their own to change."""
    known = (*_SHARED_FLAGS, *_FORMAT_FLAGS, *own_flags)
    for name in flags.keys() - set(known):
        raise unknown("flag", name, known, "Knobs go to the experiment, as in Quickstart(seed=1).")
    found = registry.get_model(model) if isinstance(model, str) else model
    experiment = found() if isinstance(found, type) else copy.deepcopy(found)
    experiment.use_assets(Assets())
    flags = {name: value for name, value in flags.items() if value is not None}
    if "tfds_data_dir" in flags:
        experiment.tfds_data_dir = flags.pop("tfds_data_dir")
    if "restore_checkpoint_dir" in flags:
        flags["restore_checkpoint_dir"] = os.fspath(flags["restore_checkpoint_dir"])
    runtime = make_runtime(flags.pop("runtime", None))

    processes.connect(*(flags.pop(name, None) for name in ("server_addr", "num_hosts", "host_idx")))
    startup.use_compile_cache(runtime)
    if port := flags.pop("jax_profiler_port", None):
        startup.start_profiler(port)
    if given := [f"--{name}" for name in _FORMAT_FLAGS if flags.pop(name, False)]:
        console.say(
            f"{' and '.join(given)}: no effect. "
            "There is one checkpoint format, which every process writes."
        )
    job = Job(job_log_dir or os.path.join("runs", experiment.qualified_name()))
    return experiment, Launch(job=job, runtime=runtime, **{"started_at": time.time(), **flags})
