"""Writes a Hugging Face folder: the whole model, or its LoRA weights as a PEFT adapter."""

import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import console
from ..core.errors import UserError
from ..data.text.chat_template import template_of
from ..data.text.tokenizers import HubTokenizer, Tokenizer
from ..models import lora
from ..models.classifier import Classifier
from ..models.config import DecoderConfig
from ..models.encoder import Encoder
from ..models.encoder_decoder import EncoderDecoder
from ..models.families import table
from ..models.families.common import Family, Tensor
from ..models.transformer import Transformer
from . import heads
from . import tokenizer as hub_tokenizer
from .adapter import ROWS
from .folder import read_json, write_json
from .load import HubWeights

_MIN_SURVIVING = 0.95
_SHARD_BYTES = 5 * 10**9


def write_model(
    folder: pathlib.Path,
    model: Transformer,
    weights: dict[str, Any],
    tokenizer: Tokenizer | None,
    base: HubWeights | None,
    dtype: str,
) -> None:
    """`base` is the model that was fine-tuned, if any."""
    original = base.written_config if base else {}
    config, (_, hub_config) = model.config, _express(model, original)
    if config.lora_rank and dtype != "float32":
        _check_update_survives(weights, config.lora_scale, dtype)
    weights = lora.merged(lora.with_new_rows(weights, config.trained_tokens), config.lora_scale)

    def ours(name: str) -> np.ndarray:
        if name in weights:
            return np.asarray(weights[name])
        module = name.removesuffix(".bias")  # A bias that the family has and the model lacks.
        return np.zeros(weights.get(f"{module}.kernel", weights.get(f"{module}.scale")).shape[0])  # type: ignore[union-attr]

    written = table.get_family(hub_config["model_type"])

    def tensors(listed: list[Tensor]) -> Iterator[tuple[str, np.ndarray]]:
        for tensor in listed:
            joined = tensor.joined([ours(name) for name in tensor.weights])
            joined = joined.mT if tensor.transposed else joined
            for name, part in zip(
                tensor.names, joined if tensor.experts else [joined], strict=True
            ):
                yield written.name_in_file(name), _narrowed(name, part, dtype)

    arch = table.architecture_of(table.resolve(hub_config))
    is_classifier = isinstance(model, Classifier)
    _write_shards(
        folder, tensors((written.classifier_tensors if is_classifier else written.tensors)(arch))
    )
    if base and base.sentence_modules and not is_classifier:
        base.sentence_modules.write_settings(folder)
        for file, own in base.sentence_modules.tensors().items():
            _save(folder / file, {name.partition(":")[2]: x for name, x in tensors(own)})
    tokens = _token_ids(tokenizer, original)
    if isinstance(model, Classifier):
        hub_config = heads.classifier_config(hub_config, model.labels, model.pad_id)
    write_json(folder / "config.json", tokens | hub_config | {"dtype": dtype, "torch_dtype": dtype})
    _write_tokenizer(folder, model, tokenizer, base)


def write_adapter(
    folder: pathlib.Path,
    model: Transformer,
    weights: dict[str, Any],
    tokenizer: Tokenizer | None,
    base: HubWeights,
    dtype: str,
) -> None:
    config, family = model.config, base.family
    found, hub_config = _express(model, base.written_config)
    if found is not family:
        raise UserError(f"The model's layers are not those of {base.name}, so no adapter fits it.")
    if hub_config["model_type"] != family.model_type:
        raise UserError(
            f"--export_adapter is not implemented for {family.model_type}, of which only the "
            "language model is read. Export it merged, or export the base model and tune that."
        )
    tensors, ranks = _adapter_tensors(family, config, weights)
    tables, tokens = lora.with_new_rows(weights, config.trained_tokens), config.trained_tokens
    if base.adapter and not set(base.adapter.tokens) <= set(tokens):
        raise UserError(f"An adapter would lack the token rows of {base.adapter.name}.")
    modules = [
        (tensor.name.removesuffix(".weight"), tensor.weights[0])
        for tensor in family.tensors(config.architecture)
        if f"new_{tensor.weights[0]}" in weights
    ]
    for theirs, ours in modules:
        tensors[f"base_model.model.{theirs}{ROWS}"] = np.asarray(tables[ours][np.array(tokens)])
    head: dict[str, Any] = {}
    if isinstance(model, Classifier):
        whole = *family.classifier, *family.pooler
        tensors |= {f"base_model.model.{t.name}": np.asarray(weights[t.weights[0]]) for t in whole}
        head = {"modules_to_save": sorted({t.name.rpartition(".")[0] for t in whole})}
        write_json(folder / heads.LABELS, heads.label_config(model.labels))
    tensors = {name: _narrowed(name, array, dtype) for name, array in tensors.items()}
    rank = config.lora_rank
    wider = {module: size for module, size in ranks.items() if size != rank}
    _save(folder / "adapter_model.safetensors", tensors)
    adapter_config = {
        "peft_type": "LORA",
        "task_type": task_names(model)[1],
        "base_model_name_or_path": base.name,
        "target_modules": sorted(ranks),
        "r": rank,
        "trainable_token_indices": {name.rpartition(".")[2]: list(tokens) for name, _ in modules}
        or None,
        "lora_alpha": config.lora_scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: config.lora_scale * size for module, size in wider.items()},
        "fan_in_fan_out": any(t.transposed for t in family.tensors(config.architecture)),
    }
    write_json(folder / "adapter_config.json", adapter_config | head)
    _write_tokenizer(folder, model, tokenizer, base)


def task_names(model: Transformer) -> tuple[str, str | None]:
    """What the model does, as the hub and as PEFT call it."""
    if isinstance(model, Classifier):
        return "text-classification", "SEQ_CLS"
    if isinstance(model, Encoder):
        return "fill-mask" if model.arch.predicts_tokens else "feature-extraction", None
    return "text-generation", "SEQ_2_SEQ_LM" if isinstance(model, EncoderDecoder) else "CAUSAL_LM"


def _express(model: Transformer, original: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    return table.express(model.without_head() if isinstance(model, Classifier) else model, original)


def _write_tokenizer(
    folder: pathlib.Path, model: Transformer, tokenizer: Tokenizer | None, base: HubWeights | None
) -> None:
    """With what a language model needs to generate, or a classifier to take padded batches."""
    if not isinstance(model, Classifier | Encoder):
        _write_generation_config(folder, tokenizer, base)
    if tokenizer:
        hub_tokenizer.write(folder, tokenizer)
    if (
        isinstance(model, Classifier)
        and isinstance(tokenizer, HubTokenizer)
        and model.pad_id is not None
    ):
        path = folder / "tokenizer_config.json"
        write_json(path, read_json(path) | {"pad_token": tokenizer.piece(model.pad_id)})


def _check_update_survives(weights: dict[str, Any], scale: float, dtype: str) -> None:
    """An adapter's update is often smaller than the step between two narrow numbers."""
    share = lora.surviving_share(weights, scale, dtype)
    told = f"Merged in {dtype}, {share:.0%} of the LoRA update survives rounding."
    if share < _MIN_SURVIVING:
        raise UserError(f"{told} Export in float32, or unmerged with --export_adapter.")
    console.say(told)


def _narrowed(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(array).max() > np.finfo(np.float16).max:
        raise UserError(f"{name} has values beyond the range of float16. Use bfloat16 or float32.")
    return np.ascontiguousarray(array, dtype)


def _token_ids(tokenizer: Tokenizer | None, original: dict[str, Any]) -> dict[str, Any]:
    endings = list(tokenizer.eos_ids) if tokenizer else []
    if isinstance(tokenizer, HubTokenizer) and tokenizer.chat_template:
        # A base model that was tuned on conversations ends with its template's marker.
        stop = template_of(tokenizer).stop
        endings += [stop] if isinstance(stop, int) and stop not in endings else []
    first = tokenizer.prefix[0] if tokenizer and tokenizer.prefix else original.get("bos_token_id")
    last = endings[0] if len(endings) == 1 else endings or original.get("eos_token_id")
    return {"bos_token_id": first, "eos_token_id": last}


def _write_generation_config(
    folder: pathlib.Path, tokenizer: Tokenizer | None, base: HubWeights | None
) -> None:
    settings = base.generation_config if base else {}
    tokens = _token_ids(tokenizer, (base.written_config if base else {}) | settings)
    # With this flag, Transformers would take the ids from config.json instead.
    kept = {key: value for key, value in settings.items() if key != "_from_model_config"}
    write_json(folder / "generation_config.json", kept | tokens)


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
        up = np.zeros((sum(tensor.sizes(weights)), len(adapted), config.lora_rank), np.float32)
        for module, outputs in zip(modules, tensor.outputs(weights), strict=True):
            if module in adapted:
                up[outputs, adapted.index(module)] = weights[f"{module}.lora_b"]
        theirs = tensor.name.removesuffix(".weight")
        for part, matrix in (("A", down), ("B", up.reshape(len(up), -1))):
            tensors[f"base_model.model.{theirs}.lora_{part}.weight"] = np.ascontiguousarray(matrix)
        ranks[".".join(theirs.split(".")[-2:])] = len(down)
    if not tensors:
        raise UserError("--export_adapter needs a checkpoint that was trained with lora_rank.")
    return tensors, ranks


def _write_shards(folder: pathlib.Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    """Holds one shard at a time. Shards get their names once their number is known."""
    held: dict[str, np.ndarray] = {}
    shard_of, count, total = {}, 0, 0
    with console.Progress("export", None, "byte") as progress:
        for name, array in tensors:
            if held and sum(item.nbytes for item in held.values()) + array.nbytes > _SHARD_BYTES:
                _save(folder / str(count), held)
                held, count = {}, count + 1
            held[name], shard_of[name], total = array, count, total + array.nbytes
            progress.advance(array.nbytes)
    _save(folder / str(count), held)
    names = [f"model-{n + 1:05d}-of-{count + 1:05d}.safetensors" for n in range(count + 1)]
    for number, name in enumerate(names if count else ["model.safetensors"]):
        (folder / str(number)).rename(folder / name)
    if count:
        weight_map = {name: names[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _save(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    import safetensors.numpy

    path.touch()
    mode = path.stat().st_mode  # The library would leave it readable by its owner alone.
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)
