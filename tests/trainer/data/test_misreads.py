"""Files that could be misread give the clean result, or a message that names the cause."""

import gzip
import os
import pathlib
import resource

import numpy as np
import pytest
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.data.io.sources import Source
from meshloop.trainer.data.text.prompts import PromptSet, is_chat, reference_of
from meshloop.trainer.inference.generator import ROW_SETTINGS
from support import write_lines
from text_support import BYTES, batches, dataset, segments

from meshloop import UserError

IDS = np.arange(1, 21)


def texts(name, content=None, **source):
    if content is not None:
        pathlib.Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    found = segments(batches(dataset(name, source=source, packing=False)))
    return [BYTES.decode([*inputs, scored[-1]]) for inputs, scored in found]


def prompts(*rows):
    found = PromptSet(name="p", source=Source(knob="files", files=write_lines("p.jsonl", rows)))
    found.prepare(make_runtime(), ROW_SETTINGS)
    return [row for _, row in found.rows()]


def llmc(magic, dtype, count=20):
    return np.array([magic, 1, count, *[0] * 253], "<i4").tobytes() + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("UP.BIN", IDS.astype("uint16").tobytes(), "uint16"),
        ("a.bin", IDS.astype("int64").tobytes(), "int64"),
        ("a.bin", llmc(20240520, "uint16"), "uint16"),
        ("a.bin", llmc(20240801, "uint32"), "uint16"),
    ],
    ids=["capitals", "int64", "llm.c", "llm.c for Llama"],
)
def test_token_files_give_their_ids(name, content, dtype):
    pathlib.Path(name).write_bytes(content)
    [(inputs, _)] = segments(batches(dataset(name, token_dtype=dtype)))
    assert inputs == IDS[:-1].tolist()


@pytest.mark.parametrize(
    ("stored", "read"), [("uint32", "uint16"), ("int64", "uint16"), ("int64", "uint32")]
)
def test_ids_that_are_wider_than_token_dtype_are_refused(stored, read):
    IDS.astype(stored).tofile("a.bin")
    with pytest.raises(UserError, match=f"token_dtype={stored}"):
        dataset("a.bin", token_dtype=read)
    np.arange(65_000, 66_000, dtype="uint32").tofile("a.bin")
    with pytest.raises(UserError, match="token_dtype=uint32"):
        dataset("a.bin", vocab_size=128_256)


def test_the_same_bytes_under_two_names_are_the_same_ids():
    np.save("a.npy", IDS)
    pathlib.Path("a.bin").write_bytes(pathlib.Path("a.npy").read_bytes())
    assert texts("a.npy") == texts("a.bin") == [bytes(IDS.tolist()).decode()]


def test_many_token_files_hold_no_open_files():
    for number in range(300):
        (IDS + number % 200).astype("uint16").tofile(f"{number}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        assert len(segments(batches(dataset("*.bin")))) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "x=", "completion": 1.50}', ["x=1.50"]),
        ("a.jsonl", '{"text": "ab", "prompt": NaN, "completion": NaN}', ["ab"]),
        (
            "a.csv",
            'text\none, two\nHello,\ntext\n"a ""b"""',
            ["one, two", "Hello,", "text", 'a "b"'],
        ),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', ["two\nlines"]),
        ("notes", "{braces} are fine", ["{braces} are fine"]),
        ("a.jsonl", '{"prompt": "Say a", "input": "a", "completion": "!", "n": 1}', ["Say a!"]),
        ("a.jsonl", '{"text": "ab", "label": false, "input": "c"}', ["ab"]),
    ],
)
def test_values_are_what_the_file_says(name, content, expected):
    assert texts(name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", '{"prompt": "a", "completion": NaN}', r"line 1: has the columns \['prompt'\]"),
        ("a.jsonl", '{"text": Infinity}', "text must be text"),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tthere\n3\tyou"\n', "line 2: a quote opens here"),
        ("rows", '{"text": "ab"}\n', r"Rename it to end in \.jsonl,"),
        ("rows.gz", gzip.compress(b'\n{"text": "ab"}\n'), r"end in \.jsonl\.gz"),
        ("rows.jsonl.txt", '{"text": "ab"}\n', r"end in \.jsonl"),
        ("rows", "prompt;completion\na;b\n", r"end in \.csv"),
        ("a.txt", "plain words".encode("utf-16-le"), "UTF-16"),
        ("a.csv", "text\nword".encode("utf-16-be"), "UTF-16"),
        ("a.bin", llmc(20240520, "uint16", 21), "header promises 21"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "label is false"),
        ("a.csv", "prompt,completion,Label\na,b,FALSE", "label is false"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "weight": 0}', "column 'weight'"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "system": "c"}', "column 'system'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_names_its_cause(name, content, complaint):
    with pytest.raises(UserError, match=complaint):
        texts(name, content)


def test_alpacas_input_is_not_dropped_unless_asked():
    row = {"instruction": "First letter?", "input": "pear", "output": " p"}
    path, columns = write_lines("a.jsonl", [row]), {"instruction": "prompt", "output": "completion"}
    with pytest.raises(UserError, match=r"line 1: .* column 'input'.*{input: ignore}"):
        texts(path, columns=columns)
    assert texts(path, columns=columns | {"input": "ignore"}) == ["First letter? p"]


def test_a_folder_with_brackets_is_no_pattern():
    os.mkdir("d [v2]")
    pathlib.Path("d [v2]/a.txt").write_text("ab")
    assert texts("d [v2]/*.txt") == texts(os.path.abspath("d [v2]/**/[a].txt")) == ["ab"]


def test_a_decode_rows_settings_are_taken_or_refused():
    assert prompts({"prompt": "a", "max_tokens": 3}) == [{"prompt": "a", "max_new_tokens": 3}]
    for name in ("temprature", "max_length"):
        with pytest.raises(UserError, match=f"column '{name}'"):
            prompts({"prompt": "a", name: 1})


def test_an_empty_reference_is_none_and_messages_go_before_a_bare_prompt():
    rows = prompts(*({"prompt": "a", "reference": given} for given in ("", " ", float("nan"), 0)))
    assert list(map(reference_of, rows)) == [None, None, None, "0"]
    both = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    assert is_chat(both) and not is_chat(both | {"completion": "Yo"})
