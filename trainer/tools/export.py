"""The `export` mode."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import safetensors

from ..config.experiment import Experiment
from ..core import console, files, trees
from ..core.errors import RunError, UserError
from ..core.protocols import Record, Tree
from ..hub import export as hub
from ..hub.card import write_card
from ..hub.load import HubWeights
from ..job import history
from ..job.finder import CheckpointFinder
from ..job.folder import Launch
from ..job.session import Session
from ..kernels.quantized import dequantized, is_quantized
from ..loops.follow import open_weights
from ..models import classifier, lora
from ..models.transformer import Transformer

_ALWAYS_TOLD = (
    "num_train_steps",
    "batch_size",
    "optimizer",
    "learning_rate",
    "schedule",
    "dtype",
    "seed",
)
_OF_TRAINING = ("loss", "tokens_seen", "epoch")


def export(
    experiment: Experiment, launch: Launch, output_dir: str, adapter: bool, dtype: str
) -> None:
    """The folder appears whole or not at all, and never replaces files."""
    if files.is_remote(output_dir):
        raise UserError(f"--output_dir must be a local folder, not {output_dir}.")
    target = pathlib.Path(output_dir).expanduser().resolve()
    _require_empty(target)
    if jax.process_count() > 1:
        raise UserError("Export runs in one process; a checkpoint opens on any devices.")
    session, weights = open_weights(experiment, launch)
    task, named = session.task, trees.flatten(dequantized(weights.params))
    if not isinstance(task.model, Transformer):
        raise UserError(
            f"Only our text models have a Hugging Face form, not {type(task.model).__name__}."
        )
    if task.model.config.prefix_length:
        raise UserError("A learned prefix (prefix_length) has no Hugging Face form.")
    base = task.pretrained if isinstance(task.pretrained, HubWeights) else None
    trained = task.trainable(named) if task.learner else ()
    is_classifier = isinstance(task.model, classifier.Classifier)
    trained = [name for name in trained if not (is_classifier and classifier.is_added(name))]
    if adapter and (
        base is None
        or not all(map(lora.is_adapter, trained))
        or (session.experiment.warm_start_dir and not _is_over(base, session, weights.params))
    ):
        raise UserError(
            "--export_adapter needs a pretrained model of which only LoRA weights were trained."
        )

    if adapter and task.frozen_dtype != "auto":
        console.say(
            f"The adapter was trained over {task.frozen_dtype} weights, and will be run over the "
            "published ones. Only a merged export is the model that was evaluated."
        )

    with _writing(target) as draft:
        model = draft, task.model, named, task.tokenizer
        if adapter and base:
            hub.write_adapter(*model, base, dtype)
        else:
            hub.write_model(*model, base, dtype)
        name, base_name = session.experiment.qualified_name(), base.name if base else None
        settings, results = _account(session, launch, weights.step)
        purpose = hub.task_names(task.model)[0]
        write_card(draft, name, base_name, adapter, purpose, weights.step, settings, results)
    console.say(f"Exported step {weights.step} to {target}")
    if base and dtype != "float32" and weights.step and not task.model.config.lora_rank:
        least = float(jax.numpy.finfo(dtype).eps) / 2
        console.say(
            f"In {dtype}, a weight that tuning moved by under {least:.2%} may be as it was."
        )


@contextlib.contextmanager
def _writing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    try:
        with files.atomic_folder(target) as draft:
            yield draft
    except (OSError, safetensors.SafetensorError) as error:
        _require_empty(target)  # Another export may have finished meanwhile.
        raise RunError(f"Cannot write {target}: {error}") from None


def _is_over(base: HubWeights, session: Session, params: Tree) -> bool:
    """Whether a warm start has brought nothing but adapters."""
    ours = trees.flatten(params, is_quantized)

    def is_kept(name: str, published: Any) -> bool:
        pair = ours[name], session.hold(name, published)
        is_added = lora.is_adapter(name) or classifier.is_added(name)
        return is_added or jax.tree.all(jax.tree.map(np.array_equal, *pair))

    return all(base.load(trees.flatten(session.float_layout), is_kept).values())


def _account(session: Session, launch: Launch, step: int) -> tuple[Record, dict[str, Record]]:
    """The knobs that trained this step, and its metrics. A model that was not trained has none."""
    finder = CheckpointFinder(launch)
    if step not in finder.steps():
        return {}, {}
    manifest = finder.open(step, verify=False).manifest
    knobs = {
        name: x
        for name, x in manifest.knobs.items()
        if name in {*manifest.overridden, *_ALWAYS_TOLD}
    }
    knobs |= (
        {"learning_rate": session.task.learner.learning_rate}
        if session.task.learner and not knobs.get("learning_rate")
        else {}
    )
    rows = {
        name: {
            key: x
            for key, x in row.items()
            if key in _OF_TRAINING or (name != "train" and key != "step")
        }
        for name, folder in history.summary_folders(finder.job.folder).items()
        for row in history.read_rows(folder)
        if row["step"] == step
    }
    return knobs, rows


def _require_empty(target: pathlib.Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Choose a new --output_dir.")
