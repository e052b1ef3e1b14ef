"""Tiny T5 and BERT folders, with every setting that bears on the result off its default."""

import json
import random

import numpy as np
import safetensors.numpy
import tokenizers
from family_support import random_family_decoder, write_config
from meshloop.trainer.core import trees
from meshloop.trainer.models.families import table

WORDS = [f"w{n}" for n in range(90)]
_T5 = {"model_type": "t5", "vocab_size": 100, "d_model": 32, "d_kv": 12, "d_ff": 48, "num_heads": 4}
_T5 |= {"num_layers": 2, "layer_norm_epsilon": 0.01, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
T5 = _T5 | {"num_decoder_layers": 4, "decoder_start_token_id": 2}
FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "vocab_size": 100}
BERT |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT |= {"intermediate_size": 48, "hidden_act": "gelu_new", "max_position_embeddings": 48}
BERT |= {"type_vocab_size": 3, "layer_norm_eps": 0.01}

_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
LARGEST_WITH_ENCODERS = {
    "t5": {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    | _XXL,
    "bert": {"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 24}
    | _LARGE,
}
"""The sizes of Flan-T5 XXL and BERT Large."""


def texts(count, longest=30, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


def pairs(count, seed=0):
    sides = zip(texts(count, 40, seed), texts(count, 25, seed + 1), strict=True)
    return [{"prompt": prompt, "completion": completion} for prompt, completion in sides]


def write_word_tokenizer(folder, model_type):
    named, frame = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}, "$A </s>"
    if model_type == "bert":
        named = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
        frame = "[CLS] $A [SEP]"
    ids = {piece: n for n, piece in enumerate([*named.values(), *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, named["unk"]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(list(named.values()))
    ends = [(piece, ids[piece]) for piece in frame.split() if piece in ids]
    core.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=ends)
    core.save(str(folder / "tokenizer.json"))
    settings = {f"{name}_token": piece for name, piece in named.items()}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_random(config, name="original"):
    """Without PyTorch."""
    folder, (model, params) = write_config(config, name), random_family_decoder(config)
    weights = trees.flatten(params)
    listed = table.get_family(config["model_type"]).tensors(model.config.architecture)
    tensors = {tensor.name: weights[tensor.weights[0]] for tensor in listed}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return write_word_tokenizer(folder, config["model_type"])


def save_with_transformers(config, name="original", dtype="float32"):
    import torch
    import transformers

    torch.manual_seed(0)
    written = transformers.AutoConfig.from_pretrained(folder := write_config(config, name))
    model = getattr(transformers, _class_name(config))(written)
    if config.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    for weight in model.parameters():
        weight.data += (0.3 if weight.ndim == 1 else 0.1) * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(name)
    return write_word_tokenizer(folder, config["model_type"])


def load_with_transformers(folder, dtype="float32"):
    """With its tokenizer."""
    import transformers

    with open(f"{folder}/config.json") as file:
        kind = getattr(transformers, _class_name(json.load(file)))
    options = {"dtype": dtype, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(folder, **options)
    assert not any(report[fault] for fault in ("missing_keys", "mismatched_keys"))
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def _class_name(config):
    return config.get("architectures", ["T5ForConditionalGeneration"])[0]


def assert_stepped_as(theirs, tuned):
    """`tuned` took one step of plain SGD at a rate of 1, and `theirs` holds the gradients."""
    after = tuned.state_dict()
    for name, weight in theirs.named_parameters():
        gradient = weight.grad.numpy()
        step = (weight.detach() - after[name]).numpy()
        tolerance = 1e-3 * np.abs(gradient).max() + 1e-6
        np.testing.assert_allclose(step, gradient, rtol=0, atol=tolerance, err_msg=name)


ONE_STEP = {"optimizer": "sgd", "learning_rate": 1.0, "num_train_steps": 1, "clip_norm": None}
ONE_STEP |= {"schedule": "constant", "warmup_steps": 0, "dtype": "float32"}
PLACES = {
    "data": {"mesh": {"data": 4}},
    "tensor": {"mesh": {"tensor": 2, "fsdp": 2}, "remat": "full", "scan_layers": True},
    "pmap": {"mesh": None, "microbatches": 2},
    "pipeline": {"mesh": {"stage": 2, "sequence": 2}},
}
