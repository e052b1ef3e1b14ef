"""BERT against Transformers, PEFT and sentence-transformers."""

import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from encoder_support import (
    BERT,
    ONE_STEP,
    PLACES,
    assert_stepped_as,
    load_with_transformers,
    save_with_transformers,
    texts,
)
from hub_support import edit_json, write_model
from meshloop.configs import hf
from meshloop.trainer.config.build import build
from meshloop.trainer.config.runtime import make_runtime
from peer_support import assert_close, open_pretrained, our_logits, their_logits
from support import logits_of, losses, read_lines, write_lines

import meshloop

pytestmark = pytest.mark.extended

TOKENS = np.random.default_rng(0).integers(5, 95, (4, 48))


def text_file(rows):
    return write_lines("texts.jsonl", [{"text": text} for text in rows])


def embeddings(folder, rows, job="job", **knobs):
    experiment = hf.Pretrained(
        pretrained=folder, eval_files=text_file(rows), dtype="float32", **knobs
    )
    meshloop.infer(experiment, job, method="embed")
    found = read_lines(f"{job}/output/validation/embed_0.jsonl")
    assert [row["text"] for row in found] == rows
    return np.array([row["embedding"] for row in found])


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertForPreTraining"])
def test_logits_match_on_import_and_after_export(kind):
    folder = save_with_transformers(BERT | {"architectures": [kind]})
    if kind == "BertForPreTraining":  # As the first published files have their norms.
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        for new, old in (("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")):
            tensors = {name.replace(new, old): x for name, x in tensors.items()}
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    meshloop.export(hf.Pretrained(pretrained=folder), "job", output_dir="again")
    ours = our_logits(TOKENS, pretrained=folder)
    edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    expected = their_logits(load_with_transformers(folder)[0], TOKENS)
    assert_close(ours, expected)
    assert_close(their_logits(load_with_transformers("again")[0], TOKENS), expected)


def test_bfloat16_is_as_near_to_float32_as_transformers_is():
    folder = save_with_transformers(BERT, dtype="bfloat16")
    exact, theirs = (
        their_logits(load_with_transformers(folder, dtype)[0], TOKENS).float().numpy()
        for dtype in ("float32", "bfloat16")
    )
    model, params = open_pretrained(pretrained=folder, dtype="bfloat16")
    ours = jax.jit(lambda params: logits_of(model, params, TOKENS))(params)
    assert 0 < np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()


@pytest.mark.parametrize(
    "place", [pytest.param(p, marks=() if p == "data" else pytest.mark.long) for p in PLACES]
)
def test_a_step_on_masked_tokens_is_transformers(place):
    import torch

    theirs, _ = load_with_transformers(folder := save_with_transformers(BERT))
    knobs = {"pretrained": folder, "train_files": text_file(texts(40, 70)), **ONE_STEP}
    experiment = hf.Finetune(**knobs, **PLACES[place])
    [data] = build(hf.Finetune(**knobs).frozen().datasets())
    data.prepare(make_runtime())
    batch, total = next(data.batches(0, range(8))), 0
    for row, ids in enumerate(batch["segment_ids"]):
        for own in (ids == segment for segment in range(1, ids.max() + 1)):
            inputs, targets, weights = (
                torch.tensor(batch[name][row, own]) for name in ("inputs", "targets", "weights")
            )
            logits = theirs(inputs[None]).logits[0]
            total += (
                torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none")
                @ weights
            )
    (loss := total / batch["weights"].sum()).backward()
    meshloop.train_and_evaluate(experiment, "job")
    assert losses("job") == pytest.approx([loss.item()], rel=1e-5)
    meshloop.export("hf.Finetune", "job", output_dir="tuned")
    assert_stepped_as(theirs, load_with_transformers("tuned")[0])


def test_a_classifier_keeps_its_new_pooler_merged_in_peft_and_back():
    import peft
    import torch
    import transformers

    folder = save_with_transformers(BERT)
    rows = [{"text": text, "label": "abc"[n % 3]} for n, text in enumerate(texts(12))]
    knobs = {"train_files": write_lines("a.jsonl", rows), "eval_files": "a.jsonl", "lora_rank": 2}
    knobs |= {"num_epochs": 40, "learning_rate": 0.01, "warmup_steps": 0, "dtype": "float32"}
    meshloop.train_and_evaluate(hf.Classifier(pretrained=folder, **knobs, mesh=None), "job")
    assert losses("job")[-1] < 1
    for form in ("adapter", "merged"):
        meshloop.export("hf.Classifier", "job", output_dir=form, export_adapter=form == "adapter")
    merged, tokenizer = load_with_transformers("merged")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = merged(**inputs).logits
        assert_close(peft.PeftModel.from_pretrained(base, "adapter")(**inputs).logits, expected)
    for job, form in (("job", None), ("from_adapter", "adapter"), ("from_merged", "merged")):
        own = {"pretrained": form, "eval_files": "a.jsonl", "mesh": None} if form else {}
        meshloop.infer(hf.Classifier(**own, dtype="float32"), job)
        [path] = pathlib.Path(job).glob("output/*/*.jsonl")
        assert_close([row["logits"] for row in read_lines(path)], expected)


def test_every_module_that_the_folder_lists_applies_also_after_export():
    import sentence_transformers
    import torch
    from sentence_transformers.sentence_transformer import modules

    base = save_with_transformers(BERT | {"architectures": ["BertModel"]}, "base")
    modes = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    steps = [modules.Transformer(str(base), max_seq_length=20, do_lower_case=True)]
    steps += [modules.Pooling(32, modes), modules.Dense(192, 24), modules.Normalize()]
    steps += [modules.Dense(24, 8, bias=False, activation_function=torch.nn.GELU())]
    prompts = {"prompts": {"query": "w1 w2 "}, "default_prompt_name": "query"}
    theirs = sentence_transformers.SentenceTransformer(modules=steps, **prompts)
    theirs.save("original", create_model_card=False)
    rows = [*texts(70), "W3 w4", ""]
    expected = theirs.encode(rows)
    np.testing.assert_allclose(embeddings("original", rows), expected, atol=1e-5)
    meshloop.export(hf.Pretrained(pretrained="original"), "job", output_dir="again")
    again = sentence_transformers.SentenceTransformer("again").encode(rows)
    np.testing.assert_allclose(again, expected, atol=1e-5)


def test_a_decoders_folder_names_its_pooling_too():
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    edit_json(write_model("base") / "tokenizer_config.json", pad_token="<|endoftext|>")
    edit_json("base/tokenizer_config.json", chat_template=None)
    steps = [modules.Transformer("base"), modules.Pooling(32, "lasttoken"), modules.Normalize()]
    theirs = sentence_transformers.SentenceTransformer(modules=steps)
    theirs.save("original", create_model_card=False)
    rows = texts(9, 60)
    ours = embeddings("original", rows, warm_start_skip=["unembedding"])
    np.testing.assert_allclose(ours, theirs.encode(rows), atol=1e-5)


def test_minilm_gives_sentence_transformers_embeddings():
    import sentence_transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    rows = ["A plane is taking off.", "  Ünïcode, CAPITALS and 😀 ", "Rivers rise. " * 200, "a"]
    expected = sentence_transformers.SentenceTransformer(name).encode(rows)
    np.testing.assert_allclose(embeddings(name, rows, mesh=None), expected, atol=1e-5)
