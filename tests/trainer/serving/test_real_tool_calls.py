"""Tool calls and reasoning in every chat template that TRL ships."""

import functools
import json
import random
import re

import jsonschema
import pytest
from meshloop.trainer.data.text.chat_template import template_of
from meshloop.trainer.data.text.conversation import Conversation
from meshloop.trainer.data.text.reply_format import reply_format_of
from meshloop.trainer.serving.protocol import Refusal
from tool_support import QUESTION, TOOLS, Asked, real_templates, tokenizer_for, tool

pytestmark = pytest.mark.extended

WITHOUT_CALLS = (
    "cohere.*|gemma3?|idefics.*|lfm2|lfm2_v3|llama3|llama3_1_v2|llava_next|mistral(_v.)?"
    "|olmo3_think.*|phi.*|qwen2(_5_vl|_base)?|smollm2|smolvlm.*|tinyllama"
)
CALLS_IN_CONTENT = "smollm3.*|deepseek_r1_distill.*|deepseekv3_v3"
ONE_CALL = "llama3_[12]|gptoss"
CALLING = [name for name in real_templates() if not re.fullmatch(WITHOUT_CALLS, name)]
WRITING = [name for name in CALLING if not re.fullmatch(CALLS_IN_CONTENT, name)]
WORDS = ["Brest", "7", "true", "né 😀", 'a "b" c', "it's", "a\\nb", "a\nb", "<b>", "{", "}]", "<|"]
WORDS += ["<tool", "</think", "[TOOL", "x, y=1", "to=", "```json"]
KINDS = {"text": "string", "n": "integer", "x": "number", "ok": "boolean", "all": "array"}
ANY = [
    tool(name, map={"type": "object"}, **{key: {"type": kind} for key, kind in KINDS.items()})
    for name in ("get", "get_more", "a-b")
]


@functools.cache
def tokenizer_of(name, markers="special"):
    return tokenizer_for(real_templates()[name].read_text(), markers)


def as_calls(calls):
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    return [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]


def written(asked, tools, reasoning, content, calls):
    """What the template writes after the prompt, less the marker that stops decoding."""
    template = template_of(asked.tokenizer)
    form = reply_format_of(template)
    answer = {"role": "assistant", "content": content, "tool_calls": as_calls(calls)}
    answer |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], reasoning or None)
    row = {"messages": [QUESTION, answer], "tools": tools}
    text = template.render(Conversation.of_row(row), None).rpartition(QUESTION["content"])[2]
    prompt = asked.prompt.rpartition(QUESTION["content"])[2]
    opening, closing = form.reasoning or ("<|channel>", "<channel|>")  # Gemma 4's.
    if not text.startswith(prompt):  # The prompt has an empty or an open block of reasoning.
        start = re.split(f"{re.escape(opening)}|{re.escape(closing)}", prompt)[0]
        text = text.removeprefix(start)
        if prompt.rstrip().endswith(opening):
            text = text.removeprefix(opening) if closing in text else closing + text
    else:
        text = text.removeprefix(prompt).removeprefix(template.lead)
    ending = form.call_ending if calls else template.marker_at(template.endings.last, -1)
    return text.rstrip().removesuffix(ending).rstrip("\n")


def random_turn(chance, name):
    def words():
        text = " ".join(chance.choices(WORDS, k=chance.randint(1, 3)))
        return text.replace("<|", "< |") if "muse_spark" in name else text  # As it would itself.

    def value(depth):
        items = [value(depth - 1) for _ in range(chance.randint(0, 2) * depth)]
        scalar = chance.choice([words(), -3, 2.5e-8, True, None])
        return chance.choice([scalar, items, {f"k{n}": item for n, item in enumerate(items)}])

    def arguments():
        given = {"text": words(), "n": chance.randint(-9, 99), "x": 0.25, "ok": False}
        given |= {"all": [value(2), value(1)], "map": {"key": value(2)}}
        return dict(chance.sample(sorted(given.items()), chance.randint(0, 3)))

    count = chance.randint(0, 1 if re.fullmatch(ONE_CALL, name) else 3)
    calls = [(chance.choice(ANY)["function"]["name"], arguments()) for _ in range(count)]
    reasoning = f"Hmm {words()}." * (chance.random() < 0.5)
    has_content = not calls or (chance.random() < 0.5 and name != "gptoss")
    return reasoning, f"Well {words()}." * has_content, calls


def test_the_templates_are_there():
    assert len(WRITING) > 80 and len(CALLING) > len(WRITING)


@pytest.mark.parametrize("name", WRITING)
def test_what_a_template_writes_parses_back_at_every_split(name):
    chance = random.Random(name)
    for markers in ("special", "text"):
        asked = Asked(tokenizer_of(name, markers), tools=ANY)
        for _ in range(4):
            reasoning, content, calls = random_turn(chance, name)
            text = written(asked, ANY, reasoning, content, calls)
            # Some templates leave out the reasoning, or the text beside a call.
            expected = reasoning * ("Hmm" in text), content * ("Well" in text), calls
            assert asked.read(text) == expected, text


@pytest.mark.parametrize("name", WRITING)
def test_a_call_that_is_cut_off_stays_text(name):
    asked = Asked(tokenizer_of(name), tools=TOOLS)
    text = written(asked, TOOLS, "", "", [("tide", {"port": "Brest"})])
    for end in range(text.rindex("tide") + 4, text.index("Brest") + 6):
        _, content, calls = asked.parse(text[:end])
        assert not calls and text[text.index("tide") : end] in content


@pytest.mark.parametrize("name", CALLING)
def test_the_prompt_has_the_tools_and_a_round_of_calls(name):
    [call] = as_calls([("tide", {"port": "Brest"})])
    messages = [
        QUESTION,
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Ask."},
        {"role": "tool", "tool_call_id": "call_of_another_server", "content": "At noon."},
    ]
    messages[1]["tool_calls"] = [call | {"id": "call_of_another_server"}]
    bare = {"type": "function", "function": {"name": "undescribed"}}
    prompt = Asked(tokenizer_of(name), messages=messages, tools=[*TOOLS, bare]).prompt
    assert all(text in prompt for text in ("tide_unit", "undescribed", "Brest", "At noon."))


@pytest.mark.parametrize("name", CALLING)
def test_the_grammar_allows_what_the_template_writes_and_only_valid_calls(name):
    chance = random.Random(name)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    # The grammar has the keys in the schema's order, and these templates sort them.
    days = {} if re.fullmatch(".*gemma.*|inkling", name) else {"days": 2}
    calls = [("tide", {"port": "Brest"} | days), ("now", {})]
    calls = calls[: 1 if re.fullmatch(ONE_CALL, name) else 2]
    for markers in ("special", "text"):
        tokenizer = tokenizer_of(name, markers)
        required = Asked(tokenizer, tools=TOOLS, tool_choice="required")
        free = Asked(tokenizer, tools=strict)
        if name in WRITING:
            text = written(required, TOOLS, "", "", calls)
            text = text.removeprefix("<|content_text|><|end_message|><|message_model|>")  # Empty.
            if not re.fullmatch("lfm2_(v2|2_5_v[345l])", name):  # The grammar quotes as JSON does.
                assert required.allows(text) and free.allows(text), text
            assert not required.allows(text.replace("Brest", "Plymouth"))
            assert not free.allows(text.replace("Brest", "Plymouth"))
            answer = written(required, TOOLS, "", "At noon.", [])
            assert free.allows(answer) and not required.allows(answer), answer
        if markers == "special":
            for _ in range(2):
                found = required.parse(required.pieces(required.sample(chance)))
                assert found[2] and not found[1]
                for function, arguments in found[2]:
                    jsonschema.validate(arguments, schemas[function])


@pytest.mark.parametrize("name", ["gptoss", "qwen2_5", "qwen3_coder"])
def test_the_grammar_takes_as_many_tools_as_a_call_may_have(name):
    tools = [tool(f"f{n}", a={"type": "string"}, b={"type": "integer"}) for n in range(512)]
    asked = Asked(tokenizer_of(name), tools=tools, tool_choice="required")
    assert asked.allows(written(asked, tools, "", "", [("f51", {"b": 3})]))


@pytest.mark.parametrize("name", sorted(real_templates().keys() - {*CALLING}))
def test_the_other_templates_refuse_tools(name):
    with pytest.raises(Refusal) as refusal:
        Asked(tokenizer_of(name), tools=TOOLS)
    assert refusal.value.status == 400
    assert re.search("no place for tools|how to call one", refusal.value.body["error"]["message"])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.now "
            "<|constrain|>json<|message|>{}",
            ("Ask.", "Wait."),
        ),
        ("llama3_1", '{"type": "function", "name": "now", "parameters": {}}', ("", "")),
        ("qwen2_5", 'Wait.\n<tool_call>{"arguments":{},"name":"now"}</tool_call>', ("", "Wait.")),
        (
            "smollm3",
            '<think>\nAsk.\n</think>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
            ("Ask.", ""),
        ),
        *(
            (
                name,
                f"{thought}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n"
                "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
                (thought[:4], ""),
            )
            for name, thought in (("deepseekv3_v3", ""), ("deepseek_r1_distill", "Ask.\n</think>"))
        ),
    ],
)
def test_forms_that_a_template_does_not_write_itself(name, text, expected):
    assert Asked(tokenizer_of(name), tools=TOOLS).read(text) == (*expected, [("now", {})])


def test_deepseeks_first_template_has_the_syntax_that_its_next_one_writes():
    first, later = (template_of(tokenizer_of(f"deepseekv3_{v}")) for v in ("v3", "v2"))
    assert reply_format_of(first).calls == reply_format_of(later).calls
