import concurrent.futures
import pathlib

import pytest
import tokenizers
from meshloop.trainer.data.io.sources import pydoc_text
from meshloop.trainer.data.text import corpus
from meshloop.trainer.data.text import tokenizers as ours
from support import write_lines
from text_support import BYTES, TEMPLATE, batches, dataset, hub_tokenizer, segments

from meshloop import UserError

STYLES = ["byte_level", "sentencepiece"]
CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("user", "say yes"),
        ("assistant", "yes"),
        ("user", "no"),
        ("assistant", "no"),
    ]
]


def library_ids(tokenizer, text):
    return tokenizers.Tokenizer.from_str(tokenizer.hub_files()["tokenizer.json"]).encode(text).ids


@pytest.mark.parametrize("style", STYLES)
def test_a_long_file_gets_the_tokens_of_one_call(style):
    text = pydoc_text(held_out=False)[:200_000] + "語" * 70_000 + " 😀 end"
    pathlib.Path("long.txt").write_text(text)
    tokenizer = hub_tokenizer(style)
    found = segments(batches(dataset("long.txt", tokenizer, seq_len=512)))
    assert [token for _, targets in found for token in targets] == library_ids(tokenizer, text)[1:]


@pytest.mark.parametrize("style", STYLES)
def test_a_completion_is_tokenized_jointly_and_ends_with_eos_only_in_training(style):
    tokenizer = hub_tokenizer(style)
    path = write_lines("a.jsonl", [{"prompt": "Call the", "completion": " function now"}])
    joint, alone = (library_ids(tokenizer, text) for text in ("Call the function now", "Call the"))
    [(inputs, scored)] = segments(batches(dataset(path, tokenizer)))
    assert inputs == joint[:-1]
    common = next(
        n for n, pair in enumerate(zip(joint, [*alone, None], strict=False)) if pair[0] != pair[1]
    )
    assert scored == joint[common:]
    [(_, trained)] = segments(batches(dataset(path, tokenizer, is_training=True, batch_size=1), 1))
    assert trained == [*scored, 1]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        # Like Qwen3, it writes the last answer differently from earlier ones.
        TEMPLATE.replace(
            "{{ m.content }}",
            "{% if loop.last and m.role != 'user' %}hmm {% endif %}{{ m.content }}",
        ),
    ],
)
def test_only_assistant_turns_and_their_endings_have_a_loss(template):
    tokenizer = hub_tokenizer(template=template)
    path = write_lines("a.jsonl", [{"messages": CHAT}])
    [(_, scored)] = segments(batches(dataset(path, tokenizer, seq_len=128)))
    assert scored == tokenizer.encode("yes</s>" + "hmm " * ("hmm" in template) + "no</s>")


def test_chat_templates_run_in_a_sandbox():
    tokenizer = hub_tokenizer(template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(UserError, match=r"chat template failed.*unsafe"):
        dataset(write_lines("a.jsonl", [{"messages": CHAT}]), tokenizer)


def test_the_cache_follows_the_content_the_tokenizer_and_bos():
    path = write_lines(
        "a.jsonl", [{"text": text} for text in ("one two", "<s>three four", "five six")]
    )

    def bos_counts(tokenizer):
        return sorted(inputs.count(0) for inputs, _ in segments(batches(dataset(path, tokenizer))))

    assert bos_counts(hub_tokenizer()) == [0, 0, 1]
    assert bos_counts(hub_tokenizer(add_bos=True)) == [1, 1, 1]
    assert bos_counts(hub_tokenizer("sentencepiece")) == [1, 1, 1]
    write_lines(path, [{"text": "ab"}])
    assert segments(batches(dataset(path))) == [([97], [98])]


def test_racing_readers_build_the_cache_once(monkeypatch, tmp_path):
    builds, write = [], corpus.write_corpus
    monkeypatch.setattr(corpus, "write_corpus", lambda *arguments: builds.append(write(*arguments)))
    path = write_lines("a.jsonl", [{"text": f"{tmp_path} {n}"} for n in range(2000)])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: segments(batches(dataset(path), 2)), range(4)))
    assert len(builds) == 1
    assert found[0] and all(other == found[0] for other in found)


def test_dropped_and_truncated_rows_are_reported(capsys):
    rows = [("a", "b"), ("a", "b" * 50), ("a" * 50, "b")]
    path = write_lines(
        "a.jsonl", [*({"prompt": p, "completion": c} for p, c in rows), {"text": ""}]
    )
    dataset(path, is_training=True)
    told = capsys.readouterr().err
    assert "dropped 1 rows that have no token to learn from" in told and "line 4" in told
    assert "1 truncated, 1 dropped" in told


def test_an_unknown_character_names_its_line():
    path = write_lines("a.jsonl", [{"text": "ab"}, {"text": "aç"}])
    with pytest.raises(UserError, match="line 2: The character 'ç'"):
        dataset(path, ours.from_spec(ours.char_spec(["ab"])))


@pytest.mark.parametrize("tokenizer", [BYTES, ours.from_spec(ours.char_spec(["a é\n😀"]))])
def test_built_in_tokenizers_export_to_the_same_ids(tokenizer):
    assert library_ids(tokenizer, "é a\n😀") == tokenizer.encode("é a\n😀")
