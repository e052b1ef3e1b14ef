import collections
import itertools
import math

import numpy as np
import pytest
from support import write_lines
from text_support import batches, dataset, segments


def token_file(name, tokens):
    np.array(tokens, np.uint16).tofile(name)
    return name


def documents(seed, count, longest):
    generator = np.random.default_rng(seed)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    return [
        "".join(generator.choice(letters, generator.integers(2, longest))) for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("size", "length"), [(2, 8), (9, 8), (10, 8), (97, 8), (100, 7), (250, 16), (30, 1)]
)
def test_each_epoch_predicts_each_token_once_and_no_row_is_empty(size, length):
    data = dataset(token_file("a.bin", range(size)), is_training=True, seq_len=length, batch_size=1)
    rows = (batch["targets"][batch["weights"] > 0].tolist() for batch in data.batches(0, range(1)))
    for _ in range(4):
        epoch = []
        while len(epoch) < size - 1:
            row = next(rows)
            assert row
            epoch += row
        assert sorted(epoch) == list(range(1, size))


@pytest.mark.parametrize("seed", range(3))
def test_evaluation_scores_every_token_after_the_first_once_in_consecutive_windows(seed):
    texts = documents(seed, 23, 90)
    found = segments(batches(dataset(write_lines("a.jsonl", [{"text": text} for text in texts]))))
    windows = [text.encode()[at : at + 33] for text in texts for at in range(0, len(text) - 1, 32)]
    assert sorted(found) == sorted((list(window[:-1]), list(window[1:])) for window in windows)


@pytest.mark.parametrize("shape", ["text", "completion"])
def test_training_rows_keep_documents_apart(shape):
    texts = documents(0, 50, 20)
    rows = [
        {"text": t} if shape == "text" else {"prompt": t[0], "completion": t[1:]} for t in texts
    ]
    found = batches(dataset(write_lines("a.jsonl", rows), is_training=True), 5)
    for inputs, scored in segments(found):
        assert 256 not in inputs[:-1]
        assert any(
            bytes(token for token in inputs if token < 256) in text.encode() for text in texts
        )
        assert scored[: len(inputs) - 1] == inputs[1:]
    for batch in found:
        same = (np.diff(batch["segment_ids"]) == 0) & (batch["segment_ids"][:, 1:] > 0)
        assert (batch["positions"][:, 1:] == (batch["positions"][:, :-1] + 1) * same).all()
    assert np.mean([batch["segment_ids"] > 0 for batch in found]) > 0.9


def test_a_batch_is_the_same_on_any_number_of_hosts_and_after_a_seek():
    write_lines("a.jsonl", [{"text": text} for text in documents(0, 10, 40)])
    write_lines("b.jsonl", [{"prompt": "q", "completion": text} for text in documents(1, 10, 20)])
    options = {"is_training": True, "batch_size": 6}
    data = dataset({"a.jsonl": 2, "b.jsonl": 1}, **options)
    whole = batches(data, 15)
    fresh = dataset({"a.jsonl": 2, "b.jsonl": 1}, **options)
    hosts = [fresh.batches(7 * 6, rows) for rows in (range(4), range(4, 6), range(6, 6))]
    for expected, *parts in zip(whole[7:], *hosts, strict=False):
        for name in expected:
            np.testing.assert_array_equal(
                np.concatenate([part[name] for part in parts]), expected[name]
            )
    assert segments(batches(fresh, 1, start=10**12))
    assert segments(
        batches(dataset({"a.jsonl": 2, "b.jsonl": 1}, seed=1, **options), 3)
    ) != segments(whole[:3])


def test_a_mixture_follows_its_weights():
    files = {token_file("a.bin", [1] * 50): 3, token_file("b.bin", [2] * 5000): 1}
    found = batches(dataset(files, is_training=True), 100)
    counts = collections.Counter(row[0] for batch in found for row in batch["inputs"].tolist())
    assert counts == {1: 300, 2: 100}


def test_token_shards_and_npy_files():
    token_file("a.bin", [1, 2, 3])
    np.save("b.npy", np.array([4, 5], np.int32))
    assert segments(batches(dataset(["a.bin", "b.npy"]))) == [([1, 2], [2, 3]), ([4], [5])]


def test_scores_of_completions_and_choices():
    rows = [
        {"id": "right", "prompt": "q", "completion": "aa"},
        {"prompt": "q", "completion": "za"},
        {"prompt": "q", "choices": ["z", "aaaa"], "label": 1},
    ]
    data = dataset(write_lines("a.jsonl", rows), batch_size=1, packing=False)

    def a_model_that_likes_a(batch):
        likes = batch["targets"] == ord("a")
        return {"losses": np.where(likes, 1.0, 3.0) * batch["weights"], "correct": likes}

    scores, records = data.report(map(a_model_that_likes_a, batches(data)))
    assert scores == pytest.approx(
        {
            "perplexity": math.exp(13 / 9),
            "bits_per_byte": 13 / 9 / math.log(2),
            "exact_match": 0.5,
            "example_perplexity": math.exp(3),
            "accuracy": 0,
            "accuracy_norm": 1,
        }
    )
    first, second, third = records
    assert first == {"id": "right", "loss": 1, "weight": 2, "exact_match": True}
    assert (second["id"], second["exact_match"]) == (1, False)
    assert third["choice_logprobs"] == [-3, -4]


def test_a_long_prompt_is_scored_with_the_context_nearest_its_answer():
    prompt = "".join(itertools.islice(itertools.cycle("abcdefg"), 100))
    [(inputs, scored)] = segments(
        batches(dataset(write_lines("a.jsonl", [{"prompt": prompt, "completion": "XY"}])))
    )
    assert (bytes(inputs), bytes(scored)) == ((prompt + "X")[-32:].encode(), b"XY")
