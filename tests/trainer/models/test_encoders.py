"""Encoders and encoder-decoders: their rows, the engine, embedding, and what they refuse."""

import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from encoder_support import BERT, FLAN, T5, pairs, texts, write_random
from hub_support import edit_json
from meshloop.configs import hf
from meshloop.trainer.config.build import build
from meshloop.trainer.config.runtime import make_runtime
from peer_support import open_pretrained
from support import read_lines, write_lines

import meshloop
from meshloop import UserError

CLS, SEP, MASK = 2, 3, 4
MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]


def prepared(config, rows, method=None, **knobs):
    knobs = {
        "pretrained": write_random(config),
        "train_files": write_lines("a.jsonl", rows),
    } | knobs
    found = build(hf.Finetune(eval_files="a.jsonl", **knobs).frozen().datasets())
    found = [data.for_method(method) for data in found] if method else found
    for data in found:
        data.prepare(make_runtime())
    return found


def segments(batches, *fields, ids="segment_ids"):
    return [
        tuple(tuple(batch[name][row][own == segment].tolist()) for name in fields)
        for batch in batches
        for row, own in enumerate(batch[ids])
        for segment in range(1, own.max() + 1)
    ]


def ids_of(text, first):
    return [first + int(word[1:]) for word in text.split()]


def compiled(model, method=None):
    return jax.jit(lambda params, inputs: model.apply({"params": params}, inputs, method=method))


def write_modules(folder, modules=MODULES, **pooling):
    listed = [{"type": f"sentence_transformers.models.{a}", "path": b} for a, b in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit_json(folder / "1_Pooling/config.json", **pooling)
    return folder


@pytest.mark.parametrize("seed", range(3))
def test_each_target_is_packed_beside_its_own_source(seed):
    rows = pairs(50, seed)
    _, data = prepared(T5, rows, batch_size=[1, 7, 64][seed], seq_len=30, packing=seed > 0)
    batches = list(data.batches(0, range(data.batch_size)))
    sources = segments(batches, "source", ids="source_segment_ids")
    targets = segments(batches, "inputs", "targets", "weights")
    expected = []
    for row in rows:
        source, target = ((*ids_of(row[side], 3)[:29], 1) for side in ("prompt", "completion"))
        expected.append((source, (2, *target[:-1]), target, (1.0,) * len(target)))
    assert sorted(a + b for a, b in zip(sources, targets, strict=True)) == sorted(expected)


def test_masking_covers_every_token_once_in_the_published_shares():
    rows = [{"text": text} for text in texts(400, 150)]
    training, evaluation = prepared(BERT, rows, batch_size=4096)
    found = segments(evaluation.batches(0, range(4096)), "inputs", "targets", "weights")
    assert all(x[0][0] == x[1][0] == CLS and x[0][-1] == x[1][-1] == SEP for x in found)
    inputs, targets, weights = (np.concatenate([x[n] for x in found]) for n in range(3))
    words = [token for row in rows for token in ids_of(row["text"], 5)]
    assert sorted(targets[targets > MASK]) == sorted(words)
    chosen = weights > 0
    assert (inputs == targets)[~chosen].all() and (targets[chosen] > MASK).all()
    assert (inputs[chosen] >= MASK).all()
    assert chosen.sum() / len(words) == pytest.approx(0.15, abs=0.01)
    assert (inputs[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.02)
    assert (inputs == targets)[chosen].mean() == pytest.approx(0.1, abs=0.02)

    _, other = prepared(BERT, rows, batch_size=4096, packing=False, seed=5)
    again = segments(other.batches(0, range(4096)), "inputs", "targets", "weights")
    assert sorted(again) == sorted(found)
    count = training.rows_per_epoch()
    epochs = [next(training.batches(n * count, range(count))) for n in range(2)]
    first, second = (set(segments([batch], "targets", "weights")) for batch in epochs)
    assert {x[0] for x in first} == {x[0] for x in second}
    assert len(first & second) < len(first) / 10


@pytest.mark.parametrize("done", [0, 1, 1023, 1024, 1500, 2100])
def test_packed_texts_come_out_in_order_from_any_example_on(done):
    rows = [{"text": text, "n": n} for n, text in enumerate(texts(2100, 60))]
    _, data = prepared(BERT, rows, "embed")
    batches = data.batches(data.first_row_of(done), range(data.batch_size))
    outputs = ({"seen": own - 1} for batch in batches for own in batch["examples"])
    found = [(row["id"], row["n"], row["seen"]) for row in data.records(done, outputs)]
    assert found == [(n, n, n) for n in range(done, 2100)]


def test_embeddings_of_packed_texts_are_those_of_each_alone():
    folder = write_modules(write_random(BERT), pooling_mode=["cls", "max", "mean"])
    edit_json(folder / "sentence_bert_config.json", max_seq_length=12)
    rows = texts(40)
    knobs = {"pretrained": folder, "dtype": "float32", "mesh": None}
    path = write_lines("a.jsonl", [{"text": text} for text in rows])
    meshloop.infer(hf.Pretrained(**knobs, eval_files=path), "job")
    found = [row["embedding"] for row in read_lines("job/output/validation/predict_0.jsonl")]
    model, params = open_pretrained(pretrained=folder)
    long = [n for n, text in enumerate(rows) if len(text.split()) >= 10]
    tokens = np.array([[CLS, *ids_of(rows[n], 5)[:10], SEP] for n in long])
    hidden = np.asarray(compiled(model)(params, tokens))
    joined = np.concatenate([hidden[:, 0], hidden.max(1), hidden.mean(1)], axis=1)
    expected = joined / np.linalg.norm(joined, axis=1, keepdims=True)
    np.testing.assert_allclose(np.array(found)[long], expected, atol=1e-5)


def test_the_engine_gives_the_forward_pass_log_probabilities_under_preemption():
    folder, prompts = write_random(FLAN), texts(4, 60) * 2
    knobs = {"page_size": 4, "decode_slots": 4, "num_pages": 34, "decode_context": 64}
    predictor = meshloop.Predictor(
        "hf.Pretrained", pretrained=folder, dtype="float32", mesh={"data": 4}, **knobs
    )
    del predictor.generator.schedulers[1:]
    settings = {"max_new_tokens": 30, "ignore_eos": True, "logprobs": True, "temperature": 1.0}
    rows = list(predictor.generate(prompts, **settings))
    assert predictor.generator.schedulers[0].statistics.preemptions
    sources = [[*ids_of(prompt, 3), 1] for prompt in prompts]
    source = np.array([np.pad(ids, (0, 64 - len(ids))) for ids in sources])
    targets = np.array([row["tokens"] for row in rows])
    batch = {"source": source, "source_segment_ids": np.int32(source > 0), "targets": targets}
    batch |= {
        "inputs": np.pad(targets[:, :-1], ((0, 0), (1, 0))),
        "weights": np.ones(targets.shape),
    }
    model, params = open_pretrained(pretrained=folder)
    expected = compiled(model, "score")(params, batch)["token_logprobs"]
    np.testing.assert_allclose([row["logprobs"] for row in rows], expected, atol=1e-4)
    refused = predictor.generate(["w1 " * 64, {"prompt": "w1", "prompt_logprobs": True}, ""])
    for row, cause in zip(refused, ("decode_context", "prompt_logprobs", "empty"), strict=True):
        assert cause in row["error"]


@pytest.mark.parametrize(
    ("config", "kind", "knobs", "message"),
    [
        (BERT | {"position_embedding_type": "relative_key"}, "Finetune", {}, "position_embedding"),
        (BERT | {"is_decoder": True}, "Finetune", {}, "is_decoder"),
        (T5 | {"feed_forward_proj": "gated-mish"}, "Finetune", {}, "'mish'"),
        (T5, "Classifier", {}, "is an encoder-decoder, and hf.Classifier takes a decoder or"),
        (BERT, "DPO", {}, "is an encoder, and hf.DPO takes a decoder"),
        (T5, "Finetune", {"mask_fraction": 0.3}, "mask_fraction has no effect"),
        (T5, "Finetune", {"prefix_length": 2}, "prefix_length is not implemented"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, kind, knobs, message):
    pathlib.Path("config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        getattr(hf, kind)(pretrained=".", **knobs).task()


@pytest.mark.parametrize(
    ("modules", "pooling", "message"),
    [
        ([*MODULES, ("LayerNorm", "3_LayerNorm")], {}, "lists .*LayerNorm"),
        (MODULES, {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ([*MODULES, ("Dense", "3_Dense")], {}, "no 3_Dense/model.safetensors"),
        ([*MODULES, ("Dense", "../elsewhere")], {}, "a module at '../elsewhere'"),
        (MODULES, {"pooling_mode": 7}, "malformed"),
    ],
)
def test_a_module_that_is_not_implemented_stops_embedding(modules, pooling, message):
    folder = write_modules(write_random(BERT), modules, **pooling)
    path = write_lines("a.jsonl", [{"text": "w1"}])
    with pytest.raises(UserError, match=message):
        meshloop.infer(hf.Pretrained(pretrained=folder, eval_files=path, mesh=None), "job")


def test_a_missing_head_and_a_differing_copy_are_refused():
    path = write_random(FLAN) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    head = tensors.pop("lm_head.weight")
    for extra, message in (
        ({}, "lacks.*lm_head"),
        ({"encoder.embed_tokens.weight": head}, "differs"),
    ):
        safetensors.numpy.save_file(tensors | extra, path)
        with pytest.raises(UserError, match=message):
            open_pretrained(pretrained=path.parent)


def test_alpaca_rows_give_sources_and_targets():
    _, data = prepared(T5, [{"instruction": "w1", "input": "w2", "output": "w3"}])
    source, target = (set(side.ids.tolist()) for side in data.group(0).sequences)
    assert {4, 5} <= source and 6 in target - source


def test_a_change_of_the_folders_modules_is_not_served_a_stored_result():
    folder, path = write_random(BERT), write_lines("a.jsonl", [{"text": "w1 w2 w3 w4"}])

    def embedded():
        meshloop.infer(hf.Pretrained(pretrained=folder, eval_files=path, mesh=None), "job")
        return tuple(read_lines("job/output/validation/predict_0.jsonl")[0]["embedding"])

    found = {embedded()}
    for mode in ("cls", "max"):
        write_modules(folder, pooling_mode=mode)
        found.add(embedded())
    edit_json(folder / "sentence_bert_config.json", max_seq_length=4)
    assert len(found | {embedded()}) == 4
