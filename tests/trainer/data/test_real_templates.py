"""Our masks on the chat templates that TRL ships, against their `{% generation %}` twins."""

import importlib.metadata
import random
import re

import pytest
from meshloop.trainer.data.text import chat
from meshloop.trainer.data.text.chat_template import template_of
from meshloop.trainer.data.text.conversation import Conversation
from text_support import byte_tokenizer

pytestmark = pytest.mark.extended

ANSWERS = ["e", "s", "a", "n", "Yes", "Yes", "assistant", "user", "im_end", "<|im_end", "<b>", "<"]
ANSWERS += ["think", "end", "a\nb", " spaced ", "42", "[INST", "<|im_end|> is a marker", "|"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Reads the tide.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Its name."}},
                "required": ["port"],
            },
        },
    }
]
MARKER = r"<[｜|][^<>\s'\"{}]+>|<[a-z_/]+\|?>|\[/?[A-Z_]+\]"


# Where the two differ: which one scores more, what that text is, and why.
OPENED = "the generation prompt writes this, so no model has to"
EXCEPTIONS = {
    "gemma4_v(7|8|9|10)": ("twin", r"<\|channel>thought\n", OPENED),
    "nemotron_.*": ("twin", "<think>", OPENED),
    "phi(3|3_5|4_mini.*)": ("twin", r"\n?</s>", "this EOS follows the end marker"),
    "deepseekv4_1_flash.*": ("ours", "</think>", "the prompt opens a block that the turn closes"),
    "diffusion_gemma": ("ours", r"<\|turn>model\n", "after a tool, the prompt lacks this header"),
    "qwen3_(5_think|6|8|thinking_2507)": ("ours", r"\n", "the twin adds it to the prompt's last"),
    "laguna|laguna_v2|minicpmv4_7|qwen3_5_nothink": (
        "ours",
        r"(?s)(<think>\n)?It is .*</think>\s*",
        "thinking is off by default, so the twin skips reasoning that the row does have",
    ),
}
NEVER_ALIKE = {
    "glm.*": "the twin appends the marker that ends the last turn",
    "olmo3_instruct.*": "the twin ends the last turn with another marker",
}
IN_PARTS = "idefics.*|llava_next|smolvlm"


def templates():
    try:
        folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    except importlib.metadata.PackageNotFoundError:
        return {}
    twins = {path.stem.removesuffix("_training"): path for path in folder.glob("*_training.jinja")}
    return {name: (folder / f"{name}.jinja", twin) for name, twin in sorted(twins.items())}


def conversation(chance):
    def answer(**more):
        content = chance.choice(ANSWERS)
        if chance.random() < 0.3:
            more["reasoning_content"] = f"It is {content}, surely."
        return {"role": "assistant", "content": content, **more}

    messages = [{"role": "system", "content": "Say Yes."}] * (chance.random() < 0.3)
    tools = TOOLS if chance.random() < 0.3 else None
    for _ in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": chance.choice(["Yes", "e", "Say a. ", "42"])})
        if tools and chance.random() < 0.7:
            function = {"name": "tide", "arguments": {"port": "Brest"}}
            call = {"id": "call12345", "type": "function", "function": function}
            messages.append(answer(content="", tool_calls=[call]))
            result = {"name": "tide", "tool_call_id": "call12345", "content": "Yes"}
            messages.append({"role": "tool", **result})
        messages.append(answer())
    return {"messages": messages, "tools": tools}


def twin_spans(source, row, named):
    from transformers.utils.chat_template_utils import render_jinja_template

    [text], [spans] = render_jinja_template(
        [row["messages"]], row["tools"], None, source, return_assistant_tokens_mask=True, **named
    )
    return text, spans


def differences(ours, theirs, text):
    """The stretches that only one of the masks scores. White space after an end marker is not
    among them: the twins score it, and no model ever writes it."""
    masks = [{at for start, end in spans for at in range(start, end)} for spans in (ours, theirs)]
    for side, only in (("ours", masks[0] - masks[1]), ("twin", masks[1] - masks[0])):
        for start in (at for at in only if at - 1 not in only):
            end = next(at for at in range(start, len(text) + 1) if at not in only)
            follows_a_turn = start in [end for _, end in ours]
            if not (side == "twin" and follows_a_turn and text[start:end].isspace()):
                yield side, text[start:end]


def entry_for(name, table):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def test_trl_is_installed():
    assert len(templates()) > 100


@pytest.mark.parametrize("name", templates())
def test_our_mask_on_the_plain_template_is_its_twins(name):
    plain, twin = (path.read_text() for path in templates()[name])
    markers = sorted({*re.findall(MARKER, plain), "<s>", "</s>"})
    tokenizer = byte_tokenizer(plain, markers, bos_token="<s>", eos_token="</s>")
    chance, compared = random.Random(name), 0
    side, allowed, _ = entry_for(name, EXCEPTIONS) or (None, None, None)
    for _ in range(80):
        row = theirs = conversation(chance)
        if re.fullmatch(IN_PARTS, name):
            parts = [
                m | {"content": [{"type": "text", "text": m["content"]}]} for m in row["messages"]
            ]
            theirs = row | {"messages": parts}
        try:
            expected = twin_spans(plain, theirs, tokenizer.named_tokens)[0]
            text, spans = twin_spans(twin, theirs, tokenizer.named_tokens)
        except Exception:  # It takes no tools, or no system turn.
            continue
        found = chat.render_with_answers(template_of(tokenizer), Conversation.of_row(row))
        assert found.text == expected
        assert len(found.answers) == sum(m["role"] == "assistant" for m in row["messages"])
        if text == expected:
            compared += 1
            for whose, stretch in differences(found.answers, spans, text):
                assert whose == side and re.fullmatch(allowed, stretch), (whose, stretch, text)
    assert bool(compared) != bool(entry_for(name, NEVER_ALIKE))
