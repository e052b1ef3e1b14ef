"""Finds a model's files, in a local folder or on the hub. Only JSON, Jinja and safetensors files
are ever read: no pickle, and none of the folder's code."""

import functools
import json
import os
import pathlib
import sys
from typing import Any

from ..core.errors import UserError
from ..data.tokenizers import Spec

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SMALL_FILES = ("config.json", "generation_config.json", *_TOKENIZER_FILES)
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")


def find(name: str, weights: bool = False) -> pathlib.Path:
    if os.path.isdir(name):
        return pathlib.Path(name)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")
    return _download(name, _WEIGHT_FILES if weights else _SMALL_FILES)


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> pathlib.Path:
    import huggingface_hub
    from huggingface_hub import utils

    silence = not utils.are_progress_bars_disabled() and not (
        patterns == _WEIGHT_FILES and sys.stderr.isatty()
    )
    try:
        if silence:
            utils.disable_progress_bars()
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"'{name}' is no folder, and the hub did not provide it: {reason}"
        ) from None
    finally:
        if silence:
            utils.enable_progress_bars()


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_config(name: str) -> dict[str, Any]:
    return read_json(find(name) / "config.json")


def read_tokenizer(name: str, add_bos: bool | None) -> Spec | None:
    folder = find(name)
    if not (folder / "tokenizer.json").exists():
        return None
    eos_ids = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        found = read_json(path).get("eos_token_id") if path.exists() else None
        if found is not None:
            eos_ids = found if isinstance(found, list) else [found]
            break
    present = [file for file in _TOKENIZER_FILES if (folder / file).exists()]
    for file in present[1:]:
        if file.endswith(".json"):
            read_json(folder / file)
    files = {file: (folder / file).read_text(encoding="utf-8-sig") for file in present}
    return {"kind": "hub", "files": files, "eos_ids": eos_ids, "add_bos": add_bos}


def weight_files(name: str) -> list[pathlib.Path]:
    folder = find(name, weights=True)
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise UserError(
            f"{name} has no model.safetensors. meshloop reads no pickled weights: "
            "save the model again with Transformers' save_pretrained."
        )
    shards = {os.path.basename(file) for file in read_json(index).get("weight_map", {}).values()}
    return [folder / shard for shard in sorted(shards)]
