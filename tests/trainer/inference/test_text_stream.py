import random

import pytest
from meshloop.trainer.inference.text_stream import TextStream
from text_support import BYTES, byte_tokenizer, hub_tokenizer


def pieces(tokenizer, prompt, tokens, stops=(), prompt_is_text=True):
    stream, found = TextStream(tokenizer, prompt, stops, prompt_is_text), []
    for token in tokens:
        found.append(stream.add(token))
        if stream.stopped:
            break
    return [*found, stream.flush()]


def test_a_stop_string_never_leaks_and_a_near_miss_is_flushed():
    assert pieces(BYTES, b"p", b"aENxENDb", ["END"]) == ["a", "", "", "ENx", "", "", "", ""]
    assert "".join(pieces(BYTES, b"p", b"aEN", ["END"])) == "aEN"
    assert "".join(pieces(BYTES, b"EN", b"Dx", ["END"])) == "Dx"


def test_a_broken_end_of_the_prompt_is_not_echoed():
    assert "".join(pieces(BYTES, b"hello\xf0\xff", b"ok", prompt_is_text=False)) == "ok"


def test_a_character_split_across_tokens_or_the_prompts_end_comes_whole():
    smile = "😀".encode()
    assert pieces(BYTES, b"p", smile) == ["", "", "", "😀", ""]
    assert (
        "".join(pieces(BYTES, b"hello" + smile[:2], smile[2:] + b"!", prompt_is_text=False))
        == "😀!"
    )
    assert "".join(pieces(BYTES, "a\ufffd".encode(), b"b" + smile[:3])) == "b"


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
def test_pieces_join_to_the_whole_text_up_to_the_first_stop(style):
    tokenizer, generator = hub_tokenizer(style), random.Random(0)
    words = [" the", " function", "😀", "語", "  ", "\n", " é", "tion"]
    for _ in range(300):
        ids = tokenizer.encode("Start" + "".join(generator.choices(words, k=14)))
        cut = generator.randrange(1, len(ids))
        whole = tokenizer.decode(ids)
        told = max(
            (
                text
                for n in range(cut + 1)
                if whole.startswith(text := tokenizer.decode(ids[:n]).rstrip("\ufffd"))
            ),
            key=len,
        )
        rest = whole[len(told) :]
        at = generator.randrange(len(rest))
        stop = generator.choice([rest[at : at + 7], "never"])
        assert (
            "".join(pieces(tokenizer, ids[:cut], ids[cut:], [stop], False))
            == rest.partition(stop)[0]
        )


@pytest.mark.parametrize(
    ("stops", "expected"), [(["end", "ab"], "a<|end|>b"), (["<|end|>"], "a"), (["b"], "a<|end|>")]
)
def test_a_marker_is_spelt_and_stops_only_a_stop_string_that_names_it(stops, expected):
    tokenizer = byte_tokenizer(None, ["<|end|>", "<|other|>"])
    stream, text = TextStream(tokenizer, tokenizer.encode("p"), stops, True, "", ["<|end|>"]), ""
    for token in tokenizer.encode("a<|end|><|other|>b"):
        text += "" if stream.stopped else stream.add(token)
    assert text + stream.flush() == expected
