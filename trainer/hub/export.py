"""Writes a Hugging Face folder: the whole model, or its LoRA weights as a PEFT adapter."""

import json
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..data.tokenizers import Tokenizer
from ..models import families, lora
from ..models.config import DecoderConfig
from ..models.families.common import Family, HubConfig

_SHARD_BYTES = 5 * 10**9
_REWRITTEN = ("auto_map", "rope_scaling", "layer_types", "transformers_version")


def write_model(
    folder: pathlib.Path,
    config: DecoderConfig,
    weights: dict[str, Any],
    tokenizer: Tokenizer | None,
    original: HubConfig,
    dtype: str,
) -> None:
    """`original` is the config of the model that was fine-tuned, if any."""
    family = families.family_for(config.architecture, original.get("model_type"))
    hub_config = {key: value for key, value in original.items() if key not in _REWRITTEN}
    hub_config |= family.write_config(config.architecture)
    weights = lora.merged(weights, config.lora_scale)

    def ours(name: str) -> np.ndarray:
        if name in weights:
            return np.asarray(weights[name])
        module = name.removesuffix(".bias")  # A bias that the family has and the model lacks.
        return np.zeros(weights.get(f"{module}.kernel", weights.get(f"{module}.scale")).shape[0])  # type: ignore[union-attr]

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for tensor in family.tensors(family.read_config(hub_config)):
            joined = np.concatenate([ours(name) for name in tensor.weights])
            parts = joined if tensor.experts else [joined.T if tensor.transposed else joined]
            for name, part in zip(tensor.names, parts, strict=True):
                yield name, np.ascontiguousarray(part, dtype)

    _write_shards(folder, tensors())
    eos_ids = list(tokenizer.eos_ids) if tokenizer else []
    tokens = {
        "bos_token_id": original.get("bos_token_id"),
        "eos_token_id": (eos_ids if len(eos_ids) > 1 else eos_ids[0]) if eos_ids else None,
    }
    hub_config |= {"model_type": family.model_type, "architectures": [family.class_name]}
    _write_json(
        folder / "config.json", tokens | hub_config | {"dtype": dtype, "torch_dtype": dtype}
    )
    _write_json(folder / "generation_config.json", tokens)
    _write_tokenizer(folder, tokenizer)


def write_adapter(
    folder: pathlib.Path,
    config: DecoderConfig,
    weights: dict[str, Any],
    tokenizer: Tokenizer | None,
    original: HubConfig,
    base_name: str,
) -> None:
    family = families.family_of(original)
    tensors, ranks = _adapter_tensors(family, config, weights)
    rank = config.lora_rank
    wider = {module: size for module, size in ranks.items() if size != rank}
    _save(folder / "adapter_model.safetensors", tensors)
    adapter_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "target_modules": sorted(ranks),
        "r": rank,
        "lora_alpha": config.lora_scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: config.lora_scale * size for module, size in wider.items()},
        "fan_in_fan_out": family is families.GPT2,
    }
    _write_json(folder / "adapter_config.json", adapter_config)
    _write_tokenizer(folder, tokenizer)


def _adapter_tensors(
    family: Family, config: DecoderConfig, weights: dict[str, Any]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Adapters of weights that the family fuses become one adapter of their summed rank."""
    tensors, ranks = {}, {}
    for tensor in family.tensors(config.architecture):
        modules = [name.removesuffix(".kernel") for name in tensor.weights]
        adapted = [module for module in modules if f"{module}.lora_a" in weights]
        if not adapted:
            continue
        down = np.concatenate([weights[f"{module}.lora_a"] for module in adapted])
        ups = {module: np.asarray(weights[f"{module}.lora_b"]) for module in adapted}
        up = np.block([[ups[module] * (module == row) for module in adapted] for row in modules])
        theirs = tensor.name.removesuffix(".weight")
        for part, matrix in (("A", down), ("B", up)):
            tensors[f"base_model.model.{theirs}.lora_{part}.weight"] = np.ascontiguousarray(matrix)
        ranks[".".join(theirs.split(".")[-2:])] = len(down)
    if not tensors:
        raise UserError("--export_adapter needs a checkpoint that was trained with lora_rank.")
    return tensors, ranks


def _write_shards(folder: pathlib.Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    """Holds one shard at a time. Shards get their names once their number is known."""
    held: dict[str, np.ndarray] = {}
    shard_of, count, total = {}, 0, 0
    for name, array in tensors:
        if held and sum(item.nbytes for item in held.values()) + array.nbytes > _SHARD_BYTES:
            _save(folder / str(count), held)
            held, count = {}, count + 1
        held[name], shard_of[name], total = array, count, total + array.nbytes
    _save(folder / str(count), held)
    names = [f"model-{n + 1:05d}-of-{count + 1:05d}.safetensors" for n in range(count + 1)]
    for number, name in enumerate(names if count else ["model.safetensors"]):
        (folder / str(number)).rename(folder / name)
    if count:
        weight_map = {name: names[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)


def _save(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    import safetensors.numpy

    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


def _write_tokenizer(folder: pathlib.Path, tokenizer: Tokenizer | None) -> None:
    for name, text in (tokenizer.hub_files() if tokenizer else {}).items():
        # The names come from a checkpoint, so they must not lead out of the folder.
        (folder / pathlib.Path(name).name).write_text(text, encoding="utf-8")


def _write_json(path: pathlib.Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
