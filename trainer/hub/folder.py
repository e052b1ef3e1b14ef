"""Finds a model's files, in a local folder or on the hub. No pickle is ever read, and none of
the folder's code."""

import contextlib
import functools
import glob
import json
import os
import pathlib
import sys
from typing import Any

from ..core import console, threads
from ..core.errors import UserError

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_FIRST_FILES = (*SMALL_FILES, *SENTENCE_FILES, "adapter_config.json")
_REPORT_SECONDS = 10
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def find(name: str, files: tuple[str, ...] = _FIRST_FILES) -> pathlib.Path:
    """The model's folder, in which at least `files` are present if the model has them."""
    if os.path.isdir(name):
        return pathlib.Path(name)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")
    if name.lower().endswith(".json"):
        raise UserError(f"The file {name} does not exist.")
    return _download(name, files)


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> pathlib.Path:
    import huggingface_hub
    from huggingface_hub import constants, utils

    silence = not utils.are_progress_bars_disabled() and not (
        patterns != _FIRST_FILES and sys.stderr.isatty()
    )
    blobs = pathlib.Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")

    def report() -> None:
        """For a log, which gets no bars."""
        with contextlib.suppress(OSError):
            if not sys.stderr.isatty():
                size = sum(path.stat().st_size for path in blobs.iterdir())
                console.say(f"downloading {name}  {console.format_bytes(size)}")

    try:
        if silence:
            utils.disable_progress_bars()
        with threads.repeating(report, _REPORT_SECONDS, "download"):
            return pathlib.Path(
                huggingface_hub.snapshot_download(name, allow_patterns=list(patterns))
            )
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"'{name}' is no folder, and the hub did not provide it: {reason}"
        ) from None
    finally:
        if silence:
            utils.enable_progress_bars()


def read_json(path: pathlib.Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, kind):
        raise UserError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def write_json(path: pathlib.Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def read_config(name: str) -> dict[str, Any]:
    return read_json(find(name) / "config.json")


def read_generation_config(name: str) -> dict[str, Any]:
    path = find(name) / "generation_config.json"
    return read_json(path) if path.exists() else {}


def weight_files(name: str) -> list[pathlib.Path]:
    folder = find(name, (_WHOLE, _INDEX))
    if (folder / _WHOLE).exists():
        return [folder / _WHOLE]
    if not (folder / _INDEX).exists():
        raise UserError(
            f"{name} has no model.safetensors. meshloop reads no pickled weights: "
            "save the model again with Transformers' save_pretrained."
        )
    shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    for shard in shards:
        if os.path.isabs(shard) or ".." in pathlib.Path(shard).parts:
            raise UserError(f"{folder / _INDEX} names a file outside its folder: {shard}.")
    return [find(name, tuple(map(glob.escape, shards))) / shard for shard in shards]


def open_weights(path: pathlib.Path, **options: Any) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy", **options)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def tensor_names(name: str) -> set[str]:
    return {tensor for path in weight_files(name) for tensor in open_weights(path).keys()}  # noqa: SIM118
