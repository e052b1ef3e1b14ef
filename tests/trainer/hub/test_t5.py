"""T5 against Transformers and PEFT."""

import jax
import numpy as np
import pytest
from encoder_support import (
    FLAN,
    ONE_STEP,
    PLACES,
    T5,
    assert_stepped_as,
    load_with_transformers,
    pairs,
    save_with_transformers,
    texts,
)
from meshloop.configs import hf
from meshloop.trainer.models.encoder_decoder import EncoderDecoderArchitecture, position_buckets
from peer_support import assert_close, open_pretrained
from support import losses, read_lines, records, write_lines

import meshloop

pytestmark = pytest.mark.extended

SOURCE, INPUTS = (np.random.default_rng(n).integers(3, 93, (4, 37 + n)) for n in (0, 9))
CONFIGS = {
    "original": T5,
    "flan": FLAN,
    # What Transformers 5 makes of a new model that was asked not to be tied.
    "tied but not scaled": T5 | {"scale_decoder_outputs": False, "feed_forward_proj": "gated-silu"},
}


def their_logits(model):
    import torch

    with torch.no_grad():
        found = model(torch.tensor(SOURCE), decoder_input_ids=torch.tensor(INPUTS))
    return found.logits.float().numpy()


def our_logits(**knobs):
    model, params = open_pretrained(**knobs)
    batch = {"source": SOURCE, "inputs": INPUTS, "weights": np.ones(INPUTS.shape)}

    def logits(bound):
        return bound.logits(bound.compute_predictions(batch)["hidden"])

    return jax.jit(lambda params: model.apply({"params": params}, method=logits))(params)


def their_loss(model, tokenizer, rows):
    sources = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    labels = tokenizer([row["completion"] for row in rows], padding=True, return_tensors="pt")
    labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    return model(sources.input_ids, sources.attention_mask, labels=labels).loss


def their_tokens(model, tokenizer, prompt, **settings):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    return model.generate(ids, do_sample=False, **settings)[0, 1:].tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_on_import_and_after_export(name):
    theirs, _ = load_with_transformers(save_with_transformers(CONFIGS[name]))
    assert (theirs.lm_head.weight is theirs.shared.weight) == (name != "flan")
    assert theirs.config.scale_decoder_outputs == (name == "original")
    meshloop.export(hf.Pretrained(pretrained="original"), "job", output_dir="again")
    expected = their_logits(theirs)
    assert_close(their_logits(load_with_transformers("again")[0]), expected)
    for folder in ("original", "again"):
        assert_close(our_logits(pretrained=folder), expected)


def test_buckets_are_transformers_at_every_distance():
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    sizes = dict.fromkeys(("vocab_size", "context", "num_layers", "num_heads", "model_dim"), 2)
    distance = np.arange(-3000, 3000)
    for count, longest in ((32, 128), (64, 256), (12, 20), (128, 1024), (32, 2048), (48, 96)):
        arch = EncoderDecoderArchitecture(
            **sizes, encoder_layers=1, position_buckets=count, longest_distance=longest
        )
        for causal in (True, False):
            arguments = torch.tensor(-distance), not causal, count, longest
            expected = T5Attention._relative_position_bucket(*arguments)
            np.testing.assert_array_equal(position_buckets(distance, arch, causal), expected)


def test_bfloat16_is_as_near_to_float32_as_transformers_is():
    folder = save_with_transformers(FLAN, dtype="bfloat16")
    exact, theirs = (
        their_logits(load_with_transformers(folder, dtype)[0]) for dtype in ("float32", "bfloat16")
    )
    ours = our_logits(pretrained=folder, dtype="bfloat16")
    assert 0 < np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()


@pytest.mark.parametrize(
    "place", [pytest.param(p, marks=() if p == "data" else pytest.mark.long) for p in PLACES]
)
def test_a_step_of_every_weight_is_transformers(place):
    theirs, tokenizer = load_with_transformers(folder := save_with_transformers(T5))
    (loss := their_loss(theirs, tokenizer, rows := pairs(16))).backward()
    knobs = {"pretrained": folder, "train_files": write_lines("a.jsonl", rows), "batch_size": 16}
    meshloop.train_and_evaluate(hf.Finetune(**knobs, **ONE_STEP, **PLACES[place]), "job")
    assert losses("job") == pytest.approx([loss.item()], rel=1e-5)
    meshloop.export("hf.Finetune", "job", output_dir="tuned")
    assert_stepped_as(theirs, load_with_transformers("tuned")[0])


def test_an_adapter_scores_alike_in_peft_merged_and_back():
    import peft

    folder, path = save_with_transformers(FLAN), write_lines("a.jsonl", rows := pairs(7))
    knobs = {"train_files": path, "eval_files": path, "lora_rank": 2, "learning_rate": 0.05}
    knobs |= {"num_train_steps": 4, "warmup_steps": 0, "dtype": "float32", "mesh": None}
    meshloop.train_and_evaluate(hf.Finetune(pretrained=folder, **knobs), "job", eval_on_test=True)
    for form in ("adapter", "merged"):
        meshloop.export("hf.Finetune", "job", output_dir=form, export_adapter=form == "adapter")
    base, tokenizer = load_with_transformers(folder)
    before = their_loss(base, tokenizer, rows).item()
    [*_, after] = losses("job", "eval_test_validation")
    assert after < before - 0.1
    tuned = peft.PeftModel.from_pretrained(base, "adapter")
    for model in (tuned, load_with_transformers("merged")[0]):
        assert their_loss(model, tokenizer, rows).item() == pytest.approx(after, rel=1e-5)
    each = [their_loss(tuned, tokenizer, [row]).item() for row in rows]
    assert [row["loss"] for row in records("job", "eval", 4)] == pytest.approx(each, rel=1e-4)
    meshloop.infer(hf.Pretrained(pretrained="adapter", eval_files=path, dtype="float32"), "back")
    scored = read_lines("back/output/validation/score_0.jsonl")
    assert [-np.mean(row["token_logprobs"]) for row in scored] == pytest.approx(each, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("flan", {"data": 4}), pytest.param("original", {"tensor": 4}, marks=pytest.mark.long)],
)
def test_greedy_and_beam_tokens_are_equal(name, mesh):
    folder, prompts = save_with_transformers(CONFIGS[name]), texts(5, 150)
    theirs = load_with_transformers(folder)
    knobs = {"pretrained": folder, "page_size": 4, "decode_slots": 3, "mesh": mesh}
    predictor = meshloop.Predictor("hf.Pretrained", **knobs, dtype="float32")
    for settings in ({"repetition_penalty": 1.7}, {"num_beams": 3}):
        settings["max_new_tokens"] = 26
        # Their cache fails on a decoder that is deeper than its encoder.
        own = {"suppress_tokens": list(range(93, 100)), "use_cache": False}
        expected = [their_tokens(*theirs, prompt, **settings, **own) for prompt in prompts]
        assert [row["tokens"] for row in predictor.generate(prompts, **settings)] == expected


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", pytest.param("google-t5/t5-small", marks=pytest.mark.long)]
)
def test_published_models_give_transformers_tokens(name):
    import transformers

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    story = "The river rose for three days, and the town moved its market up the hill. " * 12
    prompts = [
        "translate English to German: The house is wonderful, but the café  next door is loud.",
        f"summarize: {story}",
        "The <extra_id_0> walks in the park.",
    ]
    predictor = meshloop.Predictor("hf.Pretrained", pretrained=name, dtype="float32", mesh=None)
    for beams in (1, 4):
        settings = {"max_new_tokens": 20, "num_beams": beams}
        for prompt, row in zip(prompts, predictor.generate(prompts, **settings), strict=True):
            assert row["tokens"] == their_tokens(theirs, tokenizer, prompt, **settings)
            plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            assert row["text"] == tokenizer.decode(row["tokens"], **plain)
