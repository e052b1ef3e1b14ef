import gzip
import pathlib

import pyarrow
import pyarrow.parquet
import pytest
from text_support import batches, dataset, segments

from meshloop import UserError

ROWS = [{"prompt": "a, b", "completion": "é\u2028;"}, {"prompt": "c\nd", "completion": "7"}]
JSON = '{"prompt": "a, b", "completion": "é\u2028;"}\n{"prompt": "c\\nd", "completion": 7}\n'
CSV = 'prompt,completion\n"a, b",é\u2028;\n"c\nd",7\n'
EXPECTED = sorted(
    (list((row["prompt"] + row["completion"]).encode()[:-1]), list(row["completion"].encode()))
    for row in ROWS
)


def read(name, content, **options):
    pathlib.Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sorted(segments(batches(dataset(name, **options))))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON),
        (
            "a.JSONL",
            "\ufeff" + JSON.replace("}\n", "}\r\n\r\n  \r\n").replace('"prompt"', '"Prompt"'),
        ),
        ("a.jsonl.gz", gzip.compress(JSON.rstrip().encode())),
        ("a.csv", CSV),
        ("a.csv", 'completion, prompt\né\u2028;, "a, b"\n7, "c\nd"\n'),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", 'My export\n\n Prompt ;COMPLETION;note\na, b;"é\u2028;";x\n;;\n"c\nd";7;\n'),
        ("a.tsv", 'prompt\tcompletion\na, b\té\u2028;\n"c\nd"\t7'),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(name, content):
    assert read(name, content) == EXPECTED


def test_parquet_globs_and_renamed_columns():
    for number, row in enumerate(ROWS):
        table = pyarrow.table({"Q": [row["prompt"]], "a": [row["completion"]], "other": [1]})
        pyarrow.parquet.write_table(table, f"part{number}.parquet")
    for columns in ({"q": "prompt", "a": "completion"}, {"prompt": "Q", "completion": "a"}):
        assert (
            sorted(segments(batches(dataset("part*.parquet", source={"columns": columns}))))
            == EXPECTED
        )


def test_a_text_file_is_read_as_text_mode_reads_it():
    assert read("a.txt", "\ufeffab\r\ncd\re") == [(list(b"ab\ncd\n"), list(b"b\ncd\ne"))]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", '{"text": "ab"}\n\n{"text": \n', r"a\.jsonl, line 3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n["ab"]', "line 2: .* not a list"),
        ("a.jsonl", '["ab"]', "line 1: the array must hold objects, not a str"),
        ("a.jsonl", "[" * 100_000, "line 1: not JSON"),
        (
            "a.jsonl",
            '{"question": "a", "answer": "b"}',
            r"line 1: has the columns \['question', 'answer'\]",
        ),
        ("a.jsonl", '{"text": "ab", "Text": "cd"}', "two columns"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: text must be text"),
        ("a.jsonl", '{"text": "a\\ud800"}', "line 1: the text is not valid Unicode"),
        ("a.jsonl", '{"prompt": "a", "completion": ""}', "no token to learn from"),
        ("a.jsonl", '{"prompt": "a", "choices": ["b"], "label": 1}', r"line 1: label \(1\)"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "chat template"),
        ("a.jsonl", "\n\n", "no rows"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "line 1: not UTF-8"),
        ("a.txt", "", "is empty"),
        ("a.txt.gz", "not gzip", "Cannot read"),
        ("a.csv", "question;answer\na;b", r"\['question', 'answer'\]"),
        ("a.csv", "id,text\n1,fine\n2,one, two", "line 3: 3 cells under 2"),
        ("a.csv", 'text\n"never closed\nmore', "line 2: broken quoting"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.xlsx", "x", "cannot tell the format"),
        ("a.bin", b"\1\0\xff\xff", "ids from 1 to 65535"),
        ("a.bin", b"\1\0\1", "as uint16"),
    ],
)
def test_bad_files_name_the_cause(name, content, complaint):
    with pytest.raises(UserError, match=complaint):
        read(name, content)
