"""Tiny random models as Hugging Face folders, written without meshloop's own export."""

import json
import pathlib

import numpy as np
import safetensors.numpy
from text_support import CHATML, byte_tokenizer


def write_model(name="model", tokenizer=None, dtype=np.float32, std=0.2, **changes):
    tokenizer = tokenizer or byte_tokenizer(CHATML)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = {"model_type": "llama", "vocab_size": tokenizer.vocab_size, **sizes} | changes
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], 32))
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        shapes |= {f"{layer}.self_attn.{part}_proj": (32, 32) for part in "qkvo"}
        shapes |= {f"{layer}.mlp.{part}_proj": (32, 32) for part in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    chance = np.random.default_rng(0)
    tensors = {name: chance.normal(0, std, shape) for name, shape in shapes.items()}
    tensors |= dict.fromkeys(norms, np.ones(32))
    if config.get("tie_word_embeddings"):
        del tensors["lm_head"]
    folder = write_tokenizer(name, tokenizer)
    tensors = {f"{name}.weight": array.astype(dtype) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(name, tokenizer):
    folder = pathlib.Path(name).absolute()
    folder.mkdir(exist_ok=True)
    for file, text in tokenizer.hub_files().items():
        (folder / file).write_text(text)
    return folder


def edit_json(path, **changes):
    path = pathlib.Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
