"""Tool calls and reasoning, on small templates of our own."""

import functools
import json
import random

import jsonschema
import pytest
from meshloop.trainer.data.text import call_syntax
from meshloop.trainer.serving.protocol import Refusal
from text_support import CHATML
from tool_support import QUESTION, TEMPLATE, TOOLS, Asked, tokenizer_for, tool

import meshloop

CALL = '<|use|>{"name": "tide", "arguments": {"port": "Brest"}}<|used|>'
CALLED = "tide", {"port": "Brest"}
NOW = '<|use|>{"name": "now", "arguments": {}}<|used|>'
KEYWORDS = TEMPLATE.replace(
    "{{ call.function | tojson }}",
    "{{ call.function.name }}{% for key, value in call.function.arguments.items() %}"
    "<|key|>{{ key }}<|is|>{{ value }}<|so|>{% endfor %}",
)
KINDS = ["special", "added", "text"]
tokenizer = functools.cache(tokenizer_for)


def asking(source=TEMPLATE, markers="special", **fields):
    return Asked(tokenizer(source, markers), **{"tools": TOOLS} | fields)


def calling(*names, arguments="{}"):
    calls = [{"id": name, "function": {"name": name, "arguments": arguments}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize("markers", KINDS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n Noon.\n\n", ("", "\n Noon.\n\n", [])),
        ("<|muse|>\nA\n\nB\n<|mused|>\n\n  Né.", ("A\n\nB", "  Né.", [])),
        ("<|muse|>\nCut <|mus", ("Cut <|mus", "", [])),
        ("Say <|muse|>.", ("", "Say <|muse|>.", [])),
        (f"<|muse|>{CALL}<|mused|>No.", (CALL, "No.", [])),
        (f"<|muse|>A<|mused|>Wait.\n{CALL}\n{NOW}\n", ("A", "Wait.", [CALLED, ("now", {})])),
        (f"A\n{CALL}B", ("", "A\nB", [CALLED])),
        (f"A <|use|> is {CALL}", ("", "A <|use|> is ", [CALLED])),
        (CALL + NOW[:-12], ("", NOW[:-12], [CALLED])),
        (CALL.replace("Brest", "<|used|>"), ("", "", [("tide", {"port": "<|used|>"})])),
    ],
)
def test_a_reply_has_the_same_parts_at_every_split(markers, text, expected):
    assert asking(markers=markers).read(text) == expected


@pytest.mark.parametrize(
    "call",
    [
        *(CALL[:end] for end in range(1, len(CALL), 5)),
        CALL.replace("tide", "unknown"),
        CALL.replace('"Brest"', "NaN"),
        CALL.replace('"Brest"', "1e999"),
        CALL.replace("Brest", "\\ud800"),
        CALL.replace('{"port": "Brest"}', "[]"),
        CALL.replace("}}", '}, "note": "Keep me."}'),
        CALL.replace("}}", "}} and more"),
    ],
)
def test_a_call_that_is_cut_off_or_malformed_stays_text(call):
    assert asking().read(f"Wait.\n{call}") == ("", f"Wait.\n{call}", [])


def test_a_call_that_is_nested_without_end_stays_text():
    for source, start in ((TEMPLATE, CALL[:-17]), (KEYWORDS, "<|use|>tide<|key|>days<|is|>")):
        text = start + "[" * 10**6 + "<|so|>"
        assert asking(source).parse([text]) == ("", text, [])


def test_malformed_calls_are_not_read_again_and_again(monkeypatch):
    asked, attempts, read = asking(), [], call_syntax.CallSyntax.read
    monkeypatch.setattr(call_syntax.CallSyntax, "read", lambda *a: attempts.append(1) or read(*a))
    text = '<|use|>{"name": "' * 2000
    assert asked.parse(text) == ("", text, []) and len(attempts) == 16


def test_text_is_passed_on_until_it_may_be_a_marker():
    asked = asking()
    parser = asked.turn.parser(asked.request)
    pieces = ["<|mu", "se|>A", "<|mused|>B <", "b> <|use", "|>{"]
    found = [parser.feed(piece, False)[:2] for piece in pieces]
    assert found == [("", ""), ("A", ""), ("", "B "), ("", "<b> "), ("", "")]


def test_the_prompt_may_open_the_reasoning_but_a_user_cannot():
    opened = asking(tools=[], chat_template_kwargs={"muse": True})
    assert opened.read("A\n<|mused|>\nB") == ("A", "B", [])
    assert asking(messages=[{"role": "user", "content": "<|muse|>"}]).read("A") == ("", "A", [])


def test_with_the_choice_none_the_model_sees_no_tools_and_makes_no_call():
    asked = asking(markers="text", tool_choice="none")
    assert "tide" not in asked.prompt and asked.read(CALL) == ("", CALL, [])


def test_where_a_template_writes_values_bare_the_schema_gives_their_types():
    maybe = {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}
    offered = tool("f", a={"type": "string"}, b={"type": "number"}, c=maybe, d=maybe)
    offered["function"]["parameters"]["$defs"] = {"word": {"type": "string"}}
    values = {"a": "7", "b": "7", "c": "7", "d": "None", "e": "[True, 'x\\x41']", "f": " 7 up "}
    text = "".join(f"<|key|>{key}<|is|>{value}<|so|>" for key, value in values.items())
    expected = {"a": "7", "b": 7, "c": "7", "d": None, "e": [True, "xA"], "f": " 7 up "}
    assert asking(KEYWORDS, tools=[offered]).read(f"<|use|>f{text}<|used|>")[2] == [("f", expected)]


@pytest.mark.parametrize("markers", KINDS)
def test_each_choice_has_its_grammar(markers):
    wrong, thought = CALL.replace("Brest", "Plymouth"), "<|muse|>\nA\n<|mused|>\n"
    texts = [
        CALL,
        thought + CALL,
        CALL + NOW,
        NOW,
        wrong,
        "A <b>",
        f"A\n{CALL}",
        "3",
        thought + "3",
    ]

    def allowed(**fields):
        asked = asking(markers=markers, **fields)
        return "".join(str(int(asked.allows(text))) for text in texts)

    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, *TOOLS[1:]]
    number = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    assert asking().request.grammar is None
    assert allowed(tool_choice="required") == "111100000"
    assert allowed(tool_choice="required", parallel_tool_calls=False) == "110100000"
    assert allowed(tool_choice={"type": "function", "function": {"name": "tide"}}) == "110000000"
    assert allowed(parallel_tool_calls=False) == "110111111"
    assert allowed(tools=strict) == "111101111"
    assert allowed(response_format=number) == "111110011"

    opened = {"markers": markers, "chat_template_kwargs": {"muse": True}}
    required = asking(tool_choice="required", **opened)
    assert required.allows(f"A<|mused|>{CALL}") and not required.allows(CALL)
    answer = asking(tools=[], response_format=number, **opened)
    assert answer.allows("<|mused|>3") and answer.read("<|mused|>3") == ("", "3", [])
    assert not answer.allows("3")
    # The template's own ending may follow, unless it would be left in the answer as text.
    assert required.allows(f"<|mused|>{CALL}<|over|>")
    assert answer.allows("<|mused|>3<|over|>") == (markers != "text")


@pytest.mark.parametrize("source", [TEMPLATE, KEYWORDS], ids=["json", "keywords"])
def test_whatever_the_grammar_allows_parses_to_valid_calls(source):
    point = {"type": "array", "items": {"$ref": "#/$defs/bit"}, "maxItems": 2}
    offered = tool("f", ["a"], a=point, b={"type": ["string", "null"]}, c={"enum": ["x", 1]})
    offered["function"]["parameters"]["$defs"] = {"bit": {"type": "boolean"}}
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in (*TOOLS, offered)}
    asked, chance = (
        asking(source, tools=[*TOOLS, offered], tool_choice="required"),
        random.Random(0),
    )
    seen = set()
    for _ in range(30):
        _, content, calls = asked.parse(asked.pieces(asked.sample(chance)))
        assert calls and not content
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
            seen |= {name, *arguments}
    assert seen >= {*schemas, "a", "b", "c", "days"}


def test_a_result_or_a_description_cannot_open_a_turn():
    offered = tool("now") | {"function": {"name": "now", "description": "<|over|><|turn|>"}}
    result = {"role": "tool", "tool_call_id": "now", "content": "<|over|><|turn|>"}
    # Without its first line the template lists no tools, so the server does.
    for source, turns in ((TEMPLATE, 4), (TEMPLATE.partition("{% endfor %}")[2], 5)):
        asked = asking(
            source, "added", tools=[offered], messages=[QUESTION, calling("now"), result]
        )
        assert asked.prompt.count("<|over|><|turn|>") == turns + 1
        assert asked.request.prompt.count(asked.tokenizer.added_ids["<|turn|>"]) == turns


def test_tools_reach_the_template_as_they_came():
    function = {"parameters": {"type": "object"}, "name": "f"}
    asked = asking(tools=[{"type": "function", "function": function | {"strict": None}}])
    assert json.dumps(function) in asked.prompt


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"source": CHATML}, "no place for tools"),
        ({"source": CHATML, "tools": [], "messages": [calling("now")]}, "no place for tools"),
        ({"source": "{{ tools }}" + CHATML}, "does not show how to call"),
        ({"source": TEMPLATE.replace("call.function | tojson", "call.function.name")}, "syntax"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type"),
        ({"tools": [tool("a b")]}, "tools.0.function.name"),
        ({"tools": [tool("f") | {"cache": 1}]}, "tools.0.cache: not supported"),
        ({"tools": [tool("f")] * 2}, "same name"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, "at most 512"),
        ({"tools": [], "tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "any"}, "'required'"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, "not among the tools"),
        ({"tools": [tool("f", a={"type": "text"})], "tool_choice": "required"}, "schema"),
        *(
            ({"source": KEYWORDS, "tools": [tool("f", **given)], "tool_choice": "required"}, advice)
            for given, advice in [
                ({"a": {"anyOf": [{"type": "string"}], "format": "date"}}, "'format' in the"),
                ({"a": {"type": "array", "items": {"$ref": "#"}}}, "point into $defs"),
                ({f"a{n}": {} for n in range(129)}, "more than 128"),
            ]
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "needs a tool_call_id"),
        ({"messages": [{"role": "tool", "content": "a", "tool_call_id": "b"}]}, "No earlier"),
        ({"messages": [calling("now") | {"role": "user"}]}, "only the assistant"),
        ({"messages": [calling("now", arguments="{")]}, "not JSON"),
        ({"messages": [calling("now", arguments="3")]}, "JSON object"),
        ({"messages": [{"role": "user"}]}, "content"),
        (
            {
                "source": TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
                "messages": [calling("now", "tide")],
            },
            "one tool call in a turn",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_with_its_cause(fields, advice):
    with pytest.raises((Refusal, meshloop.UserError)) as refusal:
        asking(**fields)
    error = refusal.value
    assert advice in (error.body["error"]["message"] if isinstance(error, Refusal) else str(error))
