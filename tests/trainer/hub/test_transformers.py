"""Every family against Transformers, on tiny random models: import, export and adapters."""

import json
import pathlib

import numpy as np
import pytest
from meshloop.configs import hf
from peer_support import assert_close, our_logits, reference, their_logits
from support import Tiny

import meshloop

pytestmark = pytest.mark.extended

TOKENS = np.random.default_rng(0).integers(0, 300, (1, 512))
SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500_000.0}
MODELS = {
    "gpt2": (
        "gpt2",
        {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    ),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama_biased": (
        "llama",
        SIZES
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
    "mistral": ("mistral", SIZES | {"sliding_window": 40}),
    "qwen2": ("qwen2", SIZES),
    "qwen2_sliding": (
        "qwen2",
        SIZES | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0},
    ),
    "qwen3": ("qwen3", SIZES | {"head_dim": 32}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        SIZES | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    ),
}


def save_random(name, dtype="float32"):
    import torch
    import transformers

    torch.manual_seed(0)
    kind, settings = MODELS[name]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained("original", max_shard_size="100KB")
    return their_logits(reference("original"), TOKENS)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_on_import_and_after_export(name):
    expected = save_random(name, "bfloat16" if name == "qwen3" else "float32")
    assert_close(our_logits(TOKENS, pretrained="original"), expected)
    meshloop.export(hf.Pretrained(pretrained="original"), "job", output_dir="again")
    assert_close(their_logits(reference("again"), TOKENS), expected)


def test_rope_settings_are_read_and_written_in_both_schemas():
    expected = save_random("llama3")
    meshloop.export(hf.Pretrained(pretrained="original"), "job", output_dir="again")
    path = pathlib.Path("again/config.json")
    written = json.loads(path.read_text())
    for unread in (["rope_parameters"], ["rope_scaling", "rope_theta"]):
        path.write_text(
            json.dumps({key: value for key, value in written.items() if key not in unread})
        )
        assert_close(our_logits(TOKENS, pretrained="again"), expected)
        assert_close(their_logits(reference("again"), TOKENS), expected)
    assert written["rope_theta"] == 500_000


@pytest.mark.parametrize(
    ("name", "targets"), [("gpt2", ["query", "value", "down"]), ("qwen2", ["key", "out", "gate"])]
)
def test_lora_exports_merged_and_as_a_peft_adapter(name, targets):
    import peft

    before = save_random(name)
    TOKENS.astype(np.uint16).tofile("tokens.bin")
    knobs = {"lora_rank": 4, "lora_alpha": 12, "lora_targets": targets, "learning_rate": 0.05}
    knobs |= {"train_files": "tokens.bin", "seq_len": 32, "num_train_steps": 3}
    meshloop.train_and_evaluate(hf.Finetune(pretrained="original", **knobs), "job")
    tuned = our_logits(TOKENS, "job")
    assert np.abs(tuned - before.numpy()).max() > 0.1
    meshloop.export("hf.Finetune", "job", output_dir="merged")
    meshloop.export("hf.Finetune", "job", output_dir="adapter", export_adapter=True)
    assert_close(tuned, their_logits(reference("merged"), TOKENS))
    assert_close(
        tuned,
        their_logits(peft.PeftModel.from_pretrained(reference("original"), "adapter"), TOKENS),
    )


@pytest.mark.parametrize(
    "knobs",
    [{}, {"qk_norm": False, "rope_factor": 4, "rope_original_context": 16, "activation": "relu2"}],
)
def test_transformers_continues_a_prompt_as_a_model_trained_here_does(knobs):
    import transformers

    meshloop.train_and_evaluate(Tiny(init_std=0.3, **knobs), "job")
    meshloop.export(Tiny, "job", output_dir="model")
    prompt = transformers.AutoTokenizer.from_pretrained("model")("Héllo", return_tensors="pt")
    theirs = reference("model").generate(**prompt, max_new_tokens=20, do_sample=False)[0].tolist()
    [ours] = meshloop.Predictor(Tiny, "job").generate(["Héllo"], temperature=0, max_new_tokens=20)
    assert list("Héllo".encode()) + ours["tokens"] == theirs
