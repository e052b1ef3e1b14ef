"""Other trainers' rows, in each kind of file, against the clean rows that they stand for."""

import csv
import gzip
import io
import json
import pathlib
import random
from compression import zstd

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from meshloop.trainer.data.io import json_files
from support import write_lines
from text_support import BYTES, CHATML, batches, byte_tokenizer, dataset, segments

from meshloop import UserError

CHAT = byte_tokenizer(CHATML)


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


ASKED = turns(("system", "Be brief"), ("user", "Sum, é\n\n1; 2"))
EARLIER = turns(("user", "Hi"), ("assistant", "Yes?"))
ANSWER = turns(("assistant", "3"))
ALPACA = {"Instruction": "Sum, é", "input": "1; 2", "output": "3", "system": "Be brief"}
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "alpaca as text": (ALPACA, {"prompt": "Be brief\n\nSum, é\n\n1; 2\n", "completion": "3"}),
    "alpaca": (
        ALPACA | {"history": [["Hi", "Yes?"]]},
        {"messages": [ASKED[0], *EARLIER, ASKED[1], *ANSWER]},
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": SPEAKERS[t["role"]], "value": t["content"]} for t in ASKED + ANSWER
            ]
        },
        {"messages": ASKED + ANSWER},
    ),
    "trl": (
        {"prompt": [*EARLIER, ASKED[1]], "completion": ANSWER},
        {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASKED[1], *ANSWER]},
    ),
    "parts": (
        {
            "messages": [
                t | {"content": [{"type": "text", "text": c} for c in t["content"]]}
                for t in EARLIER
            ]
        },
        {"messages": EARLIER},
    ),
}


def as_csv(rows):
    text = io.StringIO()
    cells = [[x if isinstance(x, str) else json.dumps(x) for x in row.values()] for row in rows]
    csv.writer(text, delimiter=";").writerows([["An export"], list(rows[0]), *cells, []])
    return ("\ufeff" + text.getvalue()).encode()


def as_lines(rows):
    return "".join(json.dumps(row) + "\r\n\r\n" for row in rows).encode()


def written_by(write):
    def content(rows):
        write(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()

    return content


def write_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


FILES = {
    "a.jsonl": as_lines,
    "a.jsonl.zst": lambda rows: zstd.compress(as_lines(rows)),
    "a.json": lambda rows: ("\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n")).encode(),
    "a.JSON.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "a.csv": as_csv,
    "a.parquet": written_by(pyarrow.parquet.write_table),
    "a.feather": written_by(pyarrow.feather.write_feather),
    "a.arrow": written_by(write_stream),
}


def fed(files, tokenizer=CHAT, **source):
    return sorted(segments(batches(dataset(files, tokenizer, source, seq_len=128))))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_file_gives_the_tokens_and_mask_of_its_clean_row(form):
    (row, clean), tokenizer = FORMS[form], BYTES if "text" in form else CHAT
    expected = fed(write_lines("clean.jsonl", [clean] * 2), tokenizer)
    for name, content in FILES.items():
        pathlib.Path(name).write_bytes(content([row] * 2))
        assert fed(name, tokenizer) == expected, name


def test_a_folder_is_its_data_files_unless_it_has_several_splits(capsys):
    rows = [{"text": "abc"}, {"text": "de"}]
    pathlib.Path("data/deeper").mkdir(parents=True)
    write_lines("data/train-0.jsonl", rows[:1]), write_lines("data/deeper/b.json", [rows[1:]])
    for name in ("README.md", "state.json", ".hidden.txt", "plot.png"):
        pathlib.Path("data", name).write_text("no data")
    assert fed("data") == fed(write_lines("clean.jsonl", rows))
    assert "skipping 1 files" in capsys.readouterr().err
    write_lines("data/test-0.jsonl", rows)
    with pytest.raises(UserError, match="several splits"):
        fed("data")


def test_the_datasets_library_gives_a_splits_rows(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(pathlib.Path("cache").absolute()))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    rows = [{"prompt": "a", "completion": str(n)} for n in range(4)]
    pathlib.Path("set").mkdir()
    write_lines("set/train.jsonl", rows), write_lines("set/test.jsonl", rows[:1])
    for split, own in (("train[:2]", rows[:2]), ("train[2:]", rows[2:]), ("test", rows[:1])):
        assert fed(f"hf:set@{split}") == fed(write_lines("clean.jsonl", own))
    with pytest.raises(UserError, match="Cannot load hf:set@other"):
        fed("hf:set@other")


def test_a_row_template_fills_fields_from_columns():
    row = {"Q": "a {b}", "context": None, "answers": {"text": ["7", "8"]}}
    template = {"prompt": r"{{{q}}}\n{context}", "completion": "{answers[text][0]}"}
    expected = fed(write_lines("clean.jsonl", [{"prompt": "{a {b}}\n", "completion": "7"}]))
    assert fed("clean.jsonl", row_template=template) == expected
    for name in ("a.jsonl", "a.parquet"):
        pathlib.Path(name).write_bytes(FILES[name]([row]))
        assert fed(name, row_template=template) == expected
    for wrong, complaint in [
        ({"text": "{question}"}, "line 1: row_template names 'question'"),
        ({"text": "{q.__class__}"}, "names 'q.__class__'"),
        ({"text": "{answers[9]}"}, r"answers has no \[9\]"),
        ({"text": "{q"}, "literal brace"),
        ({"txet": "{q}"}, "Did you mean 'text'"),
    ]:
        with pytest.raises(UserError, match=complaint):
            fed("a.jsonl", row_template=wrong)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('[\n{"text": "a"},\n{"q": 1, "r": 2}\n]', r"line 3: has the columns \['q', 'r'\]"),
        ('[\n{"text": "a"},\n\n{"text": a}]', "line 4: not JSON"),
        ('[{"text": "a"},\n3]', "line 2: the array must hold objects"),
        ('[{"text": "a"}', "one whole array"),
        ('[{"text": "a"}]\n[{"text": "a"}]', "line 2: .* one whole array"),
        ("[]", "no rows"),
        ('[{"conversations": [{"from": "me", "value": "a"}]}]', "line 1: turn 1 is from 'me'"),
    ],
)
def test_a_broken_array_names_its_line(content, complaint):
    pathlib.Path("a.json").write_text(content)
    with pytest.raises(UserError, match=complaint):
        fed("a.json")


@pytest.mark.parametrize("seed", range(8))
def test_an_array_reads_as_json_does_wherever_its_chunks_end(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(json_files, "CHUNK_CHARACTERS", chance.randint(1, 30))
    rows = [
        {
            "text": "".join(chance.choices('a"\\]}, \n😀', k=chance.randint(2, 50))),
            "n": [1e-7, None],
        }
        for _ in range(9)
    ]
    pathlib.Path("a.json").write_text(json.dumps(rows, indent=chance.choice([None, 0, 20])))
    assert fed("a.json") == fed(write_lines("clean.jsonl", rows))


def test_held_out_rows_are_a_fixed_share_with_all_their_copies():
    rows = [{"prompt": "a", "completion": str(n)} for n in range(50)]

    def sides(files):
        return [fed(files, eval_fraction=0.1, is_held_out=side) for side in (False, True)]

    kept, held_out = sides(write_lines("a.jsonl", rows))
    assert len(held_out) == 5 and sorted(kept + held_out) == fed("a.jsonl")
    copies = {"a.jsonl": 1.0, write_lines("b.jsonl", rows[::-1]): 3.0}
    assert sides(copies) == [sorted(2 * kept), sorted(2 * held_out)]
    pathlib.Path("a.txt").write_text("a" * 90 + "b" * 10)
    assert [set(side[0][0]) for side in sides("a.txt")] == [{64}, {65}]
