"""Rows with shared prompts, and the files that pairs, prompts and labels come from."""

import dataclasses
import pathlib

import jax
import numpy as np
import pytest
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.data.io.sources import Source
from meshloop.trainer.data.text import labelled
from meshloop.trainer.data.text.groups import Group, RowFormat, Tokens
from meshloop.trainer.data.text.pairs import Pairs
from meshloop.trainer.data.text.rollout_prompts import RolloutPrompts
from meshloop.trainer.models.answers import sum_by_answer
from meshloop.trainer.tasks.objective import token_logprobs
from post_training_support import pair_rows
from support import random_decoder, write_lines
from text_support import CHATML, byte_tokenizer

import meshloop

TOKENIZER = byte_tokenizer(CHATML)


def random_groups(chance, count, answers):
    def sequence(prompt):
        ids = np.concatenate([prompt, chance.integers(0, 3, chance.integers(1, 12))])
        return Tokens(ids, np.arange(len(ids)) >= len(prompt), {"marks": ids[len(prompt) :] + 1})

    prompts = (chance.integers(0, 200, chance.integers(1, 25)) for _ in range(count))
    return [Group(n, [sequence(p) for _ in range(answers)]) for n, p in enumerate(prompts)]


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_sequence_whole(seed):
    chance = np.random.default_rng(seed)
    answers, splits = (5, True) if seed % 2 else (2, False)
    groups = random_groups(chance, int(chance.integers(1, 12)), answers)
    shapes = {"length": 64, "answers": answers, "examples": int(chance.integers(1, 6))}
    batch = RowFormat(**shapes, unfolding=2, splits=splits, token_fields=["marks"]).pack(groups)
    found = []
    for row, (sources, segments) in enumerate(
        zip(batch["sharing"]["sources"], batch["sharing"]["segment_ids"], strict=True)
    ):
        for segment in set(batch["segment_ids"][row].tolist()) - {0}:
            own = sources[segments == segment]
            inputs, targets, weights = (
                batch[n][row, own] for n in ("inputs", "targets", "weights")
            )
            assert batch["positions"][row, own].tolist() == list(range(len(own)))
            assert (inputs[1:] == targets[:-1]).all()
            assert (batch["marks"][row, own] == (targets + 1) * weights).all()
            [slot] = set(batch["answer_ids"][row, own][weights > 0].tolist())
            assert batch["lengths"][row].flat[slot] == weights.sum()
            number = batch["examples"][row, slot // answers] - 1
            found.append((number, [*inputs.tolist(), targets[-1]], weights.sum()))
    given = [(g.number, x.ids.tolist(), x.scored.sum()) for g in groups for x in g.sequences]
    assert sorted(found) == sorted(given)


@pytest.mark.parametrize("changes", [{"sliding_window": 7}, {"kind": "gpt2"}])
def test_sharing_a_prompt_changes_no_value_and_no_gradient(changes):
    model, params = random_decoder(**changes)
    groups = random_groups(np.random.default_rng(0), 5, 2)

    def run(form):
        batch = form.pack(groups)
        order = np.argsort(batch["examples"].ravel())[-len(groups) :]

        def total(params):
            values = model.apply({"params": params}, batch, method=token_logprobs)
            sums = sum_by_answer(values, batch).reshape(-1, 2)[order]
            return (sums * np.arange(10).reshape(5, 2)).sum() / 100, sums

        return batch["segment_ids"].astype(bool).sum(), jax.jit(jax.grad(total, has_aux=True))(
            params
        )

    plain = RowFormat(length=128, answers=2, examples=1, token_fields=["marks"])
    tokens, expected = run(plain)
    fewer, found = run(dataclasses.replace(plain, examples=4, unfolding=2))
    assert fewer == tokens - sum(g.sequences[0].scored.argmax() - 1 for g in groups)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), found, expected)


def prepared(kind, path, **options):
    source = Source(knob="train_files", files=str(path), **options.pop("source", {}))
    defaults = {"name": "set", "batch_size": 4, "tokenizer": TOKENIZER, "seq_len": 128}
    data = kind(**defaults | options, source=source)
    data.prepare(make_runtime())
    return data


def sides(data):
    """For each pair, each side's whole text and its scored text."""
    return [
        [(TOKENIZER.spell(x.ids.tolist()), TOKENIZER.spell(x.ids[x.scored].tolist())) for x in own]
        for own in (data.group(n).sequences for n in range(data.rows_per_epoch()))
    ]


def turn(role, content):
    return {"role": role, "content": content}


def test_every_form_of_a_conversation_gives_the_same_pair():
    history = [turn("user", "Hi"), turn("assistant", "Yes?"), turn("user", "2+2")]
    good, bad = [turn("assistant", "4")], [turn("assistant", "five")]
    rows = [
        {"prompt": history, "chosen": good, "rejected": bad},
        {"prompt": history, "chosen": "4", "rejected": "five"},
        {"chosen": history + good, "rejected": history + bad},
        {"prompt": "2+2", "chosen": history + good, "rejected": history + bad},
        {"prompt": history, "chosen": history + good, "rejected": history + bad},
        {"prompt": "2+2", "chosen": good, "rejected": bad},
    ]
    *long, short = sides(prepared(Pairs, write_lines("pairs.jsonl", rows)))
    assert all(pair == long[0] for pair in long) and "Yes?" in long[0][0][0]
    assert [scored for _, scored in long[0]] == ["4<|im_end|>", "five<|im_end|>"]
    assert short[0][0] == "<|im_start|>user\n2+2<|im_end|>\n<|im_start|>assistant\n4<|im_end|>"


def test_text_pairs_read_alike_from_any_file():
    row = {"prompt": "Two and two:", "chosen": " four", "rejected": " five"}
    whole = {"chosen": "Two and two: four", "rejected": "Two and two: five"}
    text = '\ufeffPrompt;Chosen;REJECTED\r\n\r\nTwo and two:;" four";" five"\r\n'
    pathlib.Path("pairs.csv").write_bytes(text.encode())
    expected = sides(prepared(Pairs, write_lines("pairs.jsonl", [row])))
    assert expected[0][0][1].startswith(" four<")
    assert sides(prepared(Pairs, "pairs.csv")) == expected
    assert sides(prepared(Pairs, write_lines("whole.jsonl", [whole]))) == expected


def test_bad_pairs_are_counted_and_named(capsys):
    rows = [
        {"prompt": "p", "chosen": "a", "rejected": "b"},
        {"id": "one side", "prompt": "p", "chosen": "a"},
        {"prompt": "p", "chosen": " ", "rejected": "b"},
        {"prompt": "p", "chosen": "a", "rejected": "a"},
        {"prompt": "p" * 30, "chosen": "a", "rejected": "b"},
        {"prompt": "p", "chosen": "a" * 30 + "b", "rejected": "a" * 30 + "c"},
        {"prompt": "p", "chosen": "short", "rejected": "b" * 30},
        {"prompt": "p", "chosen": "b" * 30, "rejected": "short"},
    ]
    data = prepared(Pairs, write_lines("pairs.jsonl", rows), seq_len=16)
    told = capsys.readouterr().err
    for words in [
        "2 of 8 rows lack a chosen or a rejected side, and are left out",
        "pairs.jsonl, line 2 (id one side)",
        "1 of 8 rows have two identical sides, and are left out; the first is pairs.jsonl, line 4",
        "2 of 8 rows lose an answer, or all difference, to seq_len=16",
        "2 of 8 rows have an answer cut off by seq_len=16; the first is pairs.jsonl, line 7",
    ]:
        assert words in told
    _, cut, swapped = sides(data)
    assert cut == swapped[::-1] and cut[0][1].startswith("short<") and cut[1][1] == "b" * 16
    with pytest.raises(meshloop.UserError, match=r"no usable row(.|\n)*identical"):
        prepared(Pairs, write_lines("alike.jsonl", rows[3:4]))
    with pytest.raises(meshloop.UserError, match="needs chosen and rejected"):
        prepared(Pairs, write_lines("other.jsonl", [{"good": "a", "bad": "b"}]))


def test_a_prompt_under_another_name_is_not_dropped():
    path = write_lines("pairs.jsonl", [{"Question": "Up?", "chosen": "yes", "rejected": "no"}])
    with pytest.raises(meshloop.UserError, match="does not read the column 'Question'"):
        prepared(Pairs, path)
    renamed = prepared(Pairs, path, source={"columns": {"question": "prompt"}})
    assert sides(renamed)[0][0][0].startswith("Up?yes")
    whole = {"question": "Up?", "chosen": "Up? yes", "rejected": "Up? no"}
    assert sides(prepared(Pairs, write_lines("whole.jsonl", [whole])))[0][0][1].startswith(" yes")


def test_an_epoch_has_each_pair_once_for_any_number_of_processes():
    data = prepared(Pairs, write_lines("pairs.jsonl", pair_rows(9)), is_training=True)
    for parts in ([range(4)], [range(1), range(1, 4), range(4, 4)]):
        numbers = [b["examples"] for rows in parts for b in data.batches(0, rows, stop=18)]
        seen = np.concatenate([x[x > 0] for x in numbers])
        assert sorted(seen) == sorted([*range(1, 10)] * 2)


def test_pairs_without_a_prompt_are_held_out_one_by_one():
    rows = [{side: f"{n} {side}" for side in ("chosen", "rejected")} for n in range(20)]
    path = write_lines("pairs.jsonl", rows)
    train, held = (
        sides(prepared(Pairs, path, source={"eval_fraction": 0.25, "is_held_out": side}))
        for side in (False, True)
    )
    assert (len(train), len(held)) == (15, 5) and not any(pair in train for pair in held)


def test_prompts_keep_their_columns_and_long_ones_are_counted(capsys):
    rows = [
        {"prompt": [turn("user", "Hi")], "tests": [1, 2], "reference": 1.50},
        {"prompt": "x" * 100},
        {"messages": [turn("user", "Hi"), turn("assistant", "Ho")]},
    ]
    options = {"group_size": 2, "max_new_tokens": 40}
    data = prepared(RolloutPrompts, write_lines("prompts.jsonl", rows), **options)
    assert "1 of 3 rows have a prompt that leaves no room" in capsys.readouterr().err
    messages = {"messages": [turn("user", "Hi")]}
    assert data.record(0)["row"] == messages | {"tests": [1, 2], "reference": "1.5"}
    assert data.record(1)["row"] == messages | {"reference": "Ho"} and data.record(1)["id"] == 2


def test_labels_have_one_name_in_any_format():
    pathlib.Path("a.csv").write_text("text,label\nx,10\ny,9.0\n")
    write_lines("b.jsonl", [{"text": "x", "label": 9}, {"text": "y", "label": -1.0}])
    assert labelled.labels_in(Source(knob="k", files=["a.csv", "b.jsonl"])) == ["-1", "9", "10"]
    write_lines("c.jsonl", [{"text": "x", "label": x} for x in (1, "bad", "good")])
    data = prepared(labelled.LabelledTexts, "c.jsonl", labels=["bad", "good"])
    assert [data.record(n)["label"] for n in range(3)] == [1, 0, 1]
    with pytest.raises(meshloop.UserError, match="line 3: Unknown label 'good'"):
        prepared(labelled.LabelledTexts, "c.jsonl", labels=["bad", "fine"])
    write_lines("d.jsonl", [{"text": "x", "label": 0.7}])
    with pytest.raises(meshloop.UserError, match=r"line 1: The label 0\.7 is a fraction"):
        labelled.labels_in(Source(knob="k", files="d.jsonl"))
