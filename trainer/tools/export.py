"""The `export` mode."""

import os
import pathlib

import jax

from ..config.experiment import Experiment
from ..core import console, files, trees
from ..core.errors import UserError
from ..hub import export as hub
from ..hub.load import HubWeights
from ..job.folder import Launch
from ..kernels.quantized import dequantized
from ..loops.follow import open_weights
from ..models import lora
from ..models.decoder import Decoder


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
    if not isinstance(task.model, Decoder):
        raise UserError(
            f"Only the built-in decoder has a Hugging Face form, not {type(task.model).__name__}."
        )
    if task.model.config.prefix_length:
        raise UserError("A learned prefix (prefix_length) has no Hugging Face form.")
    base = task.pretrained if isinstance(task.pretrained, HubWeights) else None
    trained = task.trainable(named) if task.learner else ()
    if adapter and (
        base is None or session.experiment.warm_start_dir or not all(map(lora.is_adapter, trained))
    ):
        raise UserError(
            "--export_adapter needs a pretrained model of which only LoRA weights were trained."
        )

    if adapter and task.frozen_dtype != "auto":
        console.say(
            f"The adapter was trained over {task.frozen_dtype} weights, and will be run over the "
            "published ones. Only a merged export is the model that was evaluated."
        )

    with files.draft_of(target) as draft:
        draft.mkdir()
        model = draft, task.model, named, task.tokenizer
        if adapter and base:
            hub.write_adapter(*model, base, dtype)
        else:
            hub.write_model(*model, base, dtype)
        _require_empty(target)  # Another export may have finished meanwhile.
        os.replace(draft, target)
    console.say(f"Exported step {weights.step} to {target}")
    if base and dtype != "float32" and weights.step and not task.model.config.lora_rank:
        least = float(jax.numpy.finfo(dtype).eps) / 2
        console.say(
            f"In {dtype}, a weight that tuning moved by under {least:.2%} may be as it was."
        )


def _require_empty(target: pathlib.Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Choose a new --output_dir.")
