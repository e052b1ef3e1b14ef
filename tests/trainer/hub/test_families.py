"""The families against Transformers' eager attention and PEFT, on tiny random models."""

import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from family_support import BASE, CONFIGS, GEMMA3, ORIGINAL, save_with_transformers
from hub_support import write_tokenizer
from meshloop.configs import hf
from peer_support import assert_close, open_pretrained, our_logits, reference, their_logits
from support import logits_of, losses, write_lines
from text_support import byte_tokenizer

import meshloop
from meshloop import UserError

pytestmark = pytest.mark.extended

TOKENS = np.random.default_rng(0).integers(0, 256, (4, 64))
TRAINING = {"train_files": "tokens.bin", "seq_len": 32, "num_train_steps": 3, "dtype": "float32"}
TRAINING |= {"warmup_steps": 0, "summary_interval_steps": 1, "batch_size": 4}
NEW = ["phi3", "olmo2", "smollm3", "gpt_neox", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3"]


def cases(names, *in_every_run):
    return [pytest.param(n, marks=() if n in in_every_run else pytest.mark.long) for n in names]


@pytest.fixture(autouse=True)
def _token_file(_in_own_folder):
    TOKENS.astype(np.uint16).tofile("tokens.bin")


def their_greedy(model, prompt, count):
    """Without a cache, so that each step turns as a whole sequence of its length does."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(their_logits(model, [tokens])[0, -1, :256].argmax()))
    return tokens[len(prompt) :]


def assert_decodes_as(theirs, predictor, lengths=(3, ORIGINAL - 4, ORIGINAL, 45)):
    prompts = [TOKENS[0, :length].tolist() for length in lengths]
    settings = {"max_new_tokens": 14, "banned_tokens": [256], "ignore_eos": True}
    for prompt, row in zip(prompts, predictor.generate(prompts, **settings), strict=True):
        assert row["tokens"] == their_greedy(theirs, prompt, 14)


def with_tokenizer(name):
    folder = save_with_transformers(CONFIGS[name])
    return write_tokenizer(folder, byte_tokenizer(None, special=()))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_on_import_and_after_export(name):
    theirs = reference(save_with_transformers(CONFIGS[name]))
    meshloop.export(hf.Pretrained(pretrained="original"), "job", output_dir="again")
    exported = reference("again")
    for tokens in (TOKENS, TOKENS[:, :ORIGINAL])[: 1 + ("long" in str(CONFIGS[name]))]:
        expected = their_logits(theirs, tokens)
        assert_close(our_logits(tokens, pretrained="original"), expected)
        assert_close(their_logits(exported, tokens), expected)
    names = (safetensors.numpy.load_file(f"{x}/model.safetensors") for x in ("original", "again"))
    assert next(names).keys() == next(names).keys()


@pytest.mark.parametrize("name", cases(CONFIGS, "phi3", "gemma3_text", "gpt_oss", "deepseek_v3"))
def test_greedy_tokens_are_equal_past_the_window_and_the_original_context(name):
    folder = with_tokenizer(name)
    knobs = {"page_size": 4, "decode_slots": 3, "speculative_tokens": 2, "mesh": {"data": 4}}
    predictor = meshloop.Predictor("hf.Pretrained", pretrained=folder, **knobs)
    assert_decodes_as(reference(folder), predictor)


@pytest.mark.parametrize("name", cases(NEW, "gemma2", "gpt_oss", "deepseek_v3"))
def test_bfloat16_is_as_near_to_float32_as_transformers_is(name):
    folder = save_with_transformers(CONFIGS[name], dtype="bfloat16")
    exact = their_logits(reference(folder), TOKENS).numpy()
    theirs = their_logits(reference(folder, "bfloat16"), TOKENS).float().numpy()
    ours = our_logits(TOKENS, pretrained=folder, dtype="bfloat16")
    errors = [np.abs(x - exact).mean() for x in (ours, theirs)]
    assert 0 < errors[0] <= errors[1]


@pytest.mark.parametrize("name", cases(NEW, "gpt_oss", "deepseek_v3"))
def test_a_step_of_every_weight_is_transformers_on_any_backend_and_mesh(name):
    import torch

    theirs = reference(folder := with_tokenizer(name))
    text = "Every row has this one text."
    row = torch.tensor([*byte_tokenizer(None, special=()).encode(text), 256])
    loss = torch.nn.functional.cross_entropy(theirs(row[None, :-1]).logits[0], row[1:])
    loss.backward()
    experts = {"expert": 2} if name in ("gpt_oss", "deepseek_v3") else {"fsdp": 2}
    places = {
        "mesh": {"mesh": {"tensor": 2, **experts}},
        "pmap": {"mesh": None},
        "sequence": {"mesh": {"sequence": 2, "fsdp": 2}, "remat": "full", "scan_layers": True},
    }
    knobs = TRAINING | {"optimizer": "sgd", "learning_rate": 1.0, "num_train_steps": 1}
    knobs |= {"train_files": write_lines("a.jsonl", [{"text": text}] * 8), "packing": False}
    knobs |= {"clip_norm": None, "balance_loss_weight": 0.0, "schedule": "constant"}
    for job, place in places.items():
        meshloop.train_and_evaluate(hf.Finetune(pretrained=folder, **knobs, **place), job)
        assert losses(job) == pytest.approx([loss.item()], rel=1e-5)
        meshloop.export("hf.Finetune", job, output_dir=f"{job}_model")
        tuned = reference(f"{job}_model").state_dict()
        for key, before in theirs.named_parameters():
            step, gradient = (before - tuned[key]).detach(), before.grad
            tolerance = 1e-6 + 1e-3 * gradient.abs().max().item()
            np.testing.assert_allclose(step, gradient, rtol=0, atol=tolerance, err_msg=key)
        for key in (key for key in tuned if key.endswith("correction_bias")):
            assert torch.equal(tuned[key], theirs.state_dict()[key])
    assert_decodes_as(reference("mesh_model"), meshloop.Predictor("hf.Finetune", "mesh"), (21,))


@pytest.mark.parametrize("name", cases(NEW, "phi3", "gpt_neox", "deepseek_v3"))
def test_our_adapter_is_the_same_in_peft_and_merged(name):
    import peft

    folder = with_tokenizer(name)
    knobs = TRAINING | {"lora_rank": 3, "lora_alpha": 9, "learning_rate": 0.02}
    knobs |= {"lora_targets": ["query", "value", "up"]} if name in ("phi3", "gpt_neox") else {}
    meshloop.train_and_evaluate(hf.Finetune(pretrained=folder, **knobs), "job")
    tuned = our_logits(TOKENS, "job")
    assert np.abs(tuned - their_logits(reference(folder), TOKENS).numpy()).max() > 0.1
    meshloop.export("hf.Finetune", "job", output_dir="merged")
    meshloop.export("hf.Finetune", "job", output_dir="adapter", export_adapter=True)
    assert_close(tuned, their_logits(reference("merged"), TOKENS))
    adapted = peft.PeftModel.from_pretrained(reference(folder), "adapter")
    assert_close(tuned, their_logits(adapted, TOKENS))


def save_adapter(folder, **settings):
    import peft
    import torch

    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(reference(folder), config)
    for key, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("lora_B" in key)
    model.save_pretrained("adapter")
    return model.eval()


@pytest.mark.parametrize("name", cases(NEW, "phi3", "gpt_neox", "deepseek_v3"))
def test_an_adapter_from_peft_gives_its_logits(name):
    targets = {
        "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
        "gpt_oss": ["q_proj", "v_proj", "o_proj"],
    }
    folder = save_with_transformers(CONFIGS[name])
    theirs = save_adapter(folder, target_modules=targets.get(name, "all-linear"))
    assert_close(our_logits(TOKENS, pretrained="adapter"), their_logits(theirs, TOKENS))


def test_an_adapter_on_experts_is_refused_by_name():
    folder = save_with_transformers(CONFIGS["gpt_oss"])
    save_adapter(folder, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(UserError, match="target_parameters"):
        our_logits(TOKENS, pretrained="adapter")


@pytest.mark.parametrize("as_saved", [True, False], ids=["published names", "module names"])
def test_the_language_model_of_a_multimodal_gemma(as_saved):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": vision}
    folder = save_with_transformers(config | {"mm_tokens_per_image": 4})
    theirs = reference(folder)
    if not as_saved:
        theirs.save_pretrained(folder, save_original_format=False)
    expected = their_logits(theirs, TOKENS)
    assert_close(our_logits(TOKENS, pretrained=folder), expected)
    meshloop.export(hf.Pretrained(pretrained=folder), "job", output_dir="text")
    assert json.loads(pathlib.Path("text/config.json").read_text())["model_type"] == "gemma3_text"
    assert_close(their_logits(reference("text"), TOKENS), expected)

    targets = {"target_modules": r".*language_model.*(q_proj|up_proj)"}
    adapted = save_adapter(folder, **targets, alpha_pattern={r"language_model\..*up_proj": 11})
    assert_close(our_logits(TOKENS, pretrained="adapter"), their_logits(adapted, TOKENS))
    with pytest.raises(UserError, match="export_adapter is not implemented for gemma3"):
        meshloop.export(
            hf.Pretrained(pretrained="adapter"), "j", output_dir="a", export_adapter=True
        )


def test_a_packed_sequence_turns_by_its_own_length():
    theirs = reference(folder := save_with_transformers(CONFIGS["phi3"]))
    lengths = [ORIGINAL, ORIGINAL + 1, 5]
    positions = np.concatenate([np.arange(n) for n in (*lengths, 40)])[None]
    segments = np.repeat([1, 2, 3, 0], [*lengths, 40])[None]
    tokens = np.resize(TOKENS, (1, positions.size))
    model, params = open_pretrained(pretrained=folder)
    ours = jax.jit(lambda p: logits_of(model, p, tokens, positions, segments))(params)
    for own in (segments[0] == number for number in (1, 2, 3)):
        assert_close(ours[:, own], their_logits(theirs, tokens[:, own]))


def test_added_tokens_export_with_a_family_that_writes_no_config_of_its_own():
    folder = save_with_transformers(CONFIGS["gpt_neox"] | {"vocab_size": 257})
    write_tokenizer(folder, byte_tokenizer(None, special=()))
    knobs = {"add_tokens": ["<new>"], "seq_len": 2 * BASE["max_position_embeddings"]}
    meshloop.export(hf.Pretrained(pretrained=folder, **knobs), "job", output_dir="again")
    expected = our_logits(TOKENS, pretrained=folder, **knobs)
    assert expected.shape[-1] == 258
    assert_close(their_logits(reference("again"), TOKENS), expected)
