"""PEFT's adapters as `pretrained`, and tokens that a job adds."""

import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy
from hub_support import edit_json, write_model
from meshloop.configs import hf
from peer_support import assert_close, our_logits, reference, their_logits
from support import arrays, losses, write_lines
from text_support import byte_tokenizer

import meshloop
from meshloop import UserError

QUESTION = [{"role": "user", "content": "sky?"}]
ROW = {"messages": [*QUESTION, {"role": "assistant", "content": "<blue>"}]}
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 20))


def tuned_with_new_tokens(special=(), **changes):
    """The base model has no template, and of the three tokens only those in `special`."""
    base = write_model(tokenizer=byte_tokenizer(None, special=special), **changes)
    knobs = {"chat_template": "chatml", "add_tokens": ["<blue>"], "lora_rank": 2, "seq_len": 32}
    knobs |= {"train_files": write_lines("rows.jsonl", [ROW]), "eval_files": "rows.jsonl"}
    knobs |= {"num_train_steps": 40, "learning_rate": 0.05, "batch_size": 4, "dtype": "float32"}
    meshloop.train_and_evaluate(hf.Finetune(pretrained=base, **knobs), "job", eval_on_test=True)
    meshloop.export(None, "job", output_dir="merged")
    meshloop.export(None, "job", output_dir="adapter", export_adapter=True)
    return base


@pytest.mark.parametrize(
    "changes",
    [{"tie_word_embeddings": True}, pytest.param({"vocab_size": 264}, marks=pytest.mark.extended)],
)
def test_new_tokens_are_learned_under_lora_and_survive_both_exports(changes):
    base = tuned_with_new_tokens(**changes)
    table = arrays("job", 40)["params.embedding"]
    published = safetensors.numpy.load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    assert len(table) == changes.get("vocab_size", 260)
    np.testing.assert_array_equal(table[:257], published[:257])
    np.testing.assert_allclose(table[257:260], [published[:257].mean(0)] * 3, atol=1e-6)
    assert meshloop.Predictor(None, "job").predict([QUESTION]) == ["<blue>"]
    for name in ("merged", "adapter"):
        experiment = hf.Pretrained(pretrained=name, eval_files="rows.jsonl", dtype="float32")
        [row] = meshloop.evaluate(experiment, f"of_{name}")["validation"]
        assert row["loss"] == pytest.approx(losses("job", "eval_test_validation")[-1], abs=1e-5)
    assert meshloop.Predictor(experiment, "unused").predict([QUESTION]) == ["<blue>"]
    card = pathlib.Path("adapter/README.md").read_text()
    assert "library_name: peft" in card and "eval_validation loss" in card
    assert '"rows.jsonl"' in card and str(pathlib.Path.cwd()) not in card


@pytest.mark.extended
def test_markers_that_a_base_model_has_already_are_learned_under_lora():
    base = tuned_with_new_tokens(("<|im_end|>", "<unused>"), tie_word_embeddings=True)
    before, after = (
        safetensors.numpy.load_file(f"{name}/model.safetensors")["model.embed_tokens.weight"]
        for name in (base, "merged")
    )
    assert np.flatnonzero((before != after[: len(before)]).any(1)).tolist() == [257]
    experiment = hf.Pretrained(pretrained="adapter", eval_files="rows.jsonl", dtype="float32")
    [row] = meshloop.evaluate(experiment, "of_adapter")["validation"]
    assert row["loss"] == pytest.approx(losses("job", "eval_test_validation")[-1], abs=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("tied", "special"), [(True, ()), (False, ()), (True, ("<|im_end|>", "<unused>"))]
)
def test_peft_runs_our_adapter_with_its_new_tokens(tied, special):
    import peft

    model = reference(tuned_with_new_tokens(special, tie_word_embeddings=tied))
    model.resize_token_embeddings(261 if special else 260)
    tokens = np.concatenate([TOKENS, [[257, 258, 259]] * 2], axis=1)
    assert_close(
        our_logits(tokens, "job"),
        their_logits(peft.PeftModel.from_pretrained(model, "adapter"), tokens),
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("llama", {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"v_proj": 1}}),
        ("llama", {"layers_to_transform": [1], "target_modules": ["down_proj", "k_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_that_peft_made_gives_its_logits_also_merged_and_trained_on(family, settings):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2} if family == "llama" else {}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    lora = peft.LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **settings)
    model = peft.get_peft_model(reference("base"), lora).eval()
    model.save_pretrained("adapter")
    expected = their_logits(model, TOKENS)
    assert_close(our_logits(TOKENS, pretrained="adapter"), expected)
    meshloop.export(hf.Pretrained(pretrained="adapter"), "unused", output_dir="merged")
    assert_close(their_logits(reference("merged"), TOKENS), expected)

    np.save("a.npy", TOKENS.ravel())
    knobs = {"train_files": "a.npy", "seq_len": 16, "num_train_steps": 2, "learning_rate": 0.1}
    meshloop.train_and_evaluate(hf.Finetune(pretrained="adapter", dtype="float32", **knobs), "job")
    meshloop.export(None, "job", output_dir="further", export_adapter=True)
    further = their_logits(peft.PeftModel.from_pretrained(reference("base"), "further"), TOKENS)
    assert_close(our_logits(TOKENS, "job"), further)
    assert (further - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("settings", "tensor", "complaint"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"r": 4}, None, "does not have the rank"),
        ({"base_model_name_or_path": "/gone"}, None, "is not here"),
        ({}, "base_model.model.lm_head.lora_A.weight", "lm_head.lora_A"),
    ],
)
def test_what_is_not_implemented_is_refused(settings, tensor, complaint):
    folder, module = pathlib.Path("adapter"), "base_model.model.model.layers.0.mlp.up_proj"
    folder.mkdir()
    tensors = {
        f"{module}.lora_A.weight": np.ones((2, 32)),
        f"{module}.lora_B.weight": np.ones((32, 2)),
    }
    safetensors.numpy.save_file(
        tensors | ({tensor: np.ones(1)} if tensor else {}), folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(write_model())}
    edit_json(folder / "adapter_config.json", **config | settings)
    with pytest.raises(UserError, match=complaint):
        meshloop.Predictor("hf.Pretrained", pretrained="adapter")


def test_a_run_says_which_published_sampling_defaults_it_does_not_follow(capsys):
    folder = write_model()
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_p": 0.85, "top_k": 9})
    )
    meshloop.Predictor("hf.Pretrained", pretrained=folder, top_k=3)
    assert "add --fdl.temperature=1.0 --fdl.top_p=0.85\n" in capsys.readouterr().err
