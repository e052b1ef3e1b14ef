"""Rounds of tool calls, between the official client and a tiny model tuned on a real template."""

import functools
import json

import jsonschema
import openai
import pytest
import tokenizers
from meshloop.trainer.data.text.chat_template import template_of
from meshloop.trainer.data.text.conversation import Conversation
from openai.lib.streaming.chat import ChatCompletionStreamState
from serve_support import save_tokenizer, serving
from support import Tiny
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from tool_support import real_templates, tokenizer_for, tool

import meshloop

pytestmark = pytest.mark.extended

TOOLS = [tool("tide", ["port"], port={"type": "string", "maxLength": 6}), tool("now")]
OTHER = [tool("tide", ["port"], port={"type": "string", "enum": ["Hull", "Oban"]}), TOOLS[1]]
TIMES = {"Brest": "noon", "Cork": "six"}


def question(ports):
    return {"role": "user", "content": f"Tide at {' and '.join(ports)}?"}


def rows(ports, thought):
    """One for each of the two answers."""
    functions = [{"name": "tide", "arguments": {"port": port}} for port in ports]
    calls = [{"type": "function", "function": function} for function in functions]
    asking = {"role": "assistant", "tool_calls": calls}
    asking |= dict.fromkeys(["reasoning_content", "thinking"], thought)
    results = [{"role": "tool", "content": TIMES[port]} for port in ports]
    answer = {"role": "assistant", "content": f"At {TIMES[ports[-1]]}."}
    answer |= dict.fromkeys(["reasoning_content", "thinking"], "Now I know.")
    for turns in ([asking], [asking | {"weight": 0}, *results, answer]):
        yield {"messages": [question(ports), *turns], "tools": TOOLS}


def write_tokenizer(source, folder):
    """It learns the template's long instructions as a few tokens, which keeps the rows short."""
    by_bytes = tokenizer_for(source)
    prompts = (Conversation([question([])], tools) for tools in (TOOLS, OTHER))
    texts = [template_of(by_bytes).render(prompt, None) for prompt in prompts]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=list(by_bytes.special_texts),
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    learnt = tokenizers.Tokenizer(tokenizers.models.BPE())
    # No token may span the end of a prompt.
    learnt.pre_tokenizer = Sequence(
        [Split("assistant", "isolated"), ByteLevel(False, use_regex=False)]
    )
    learnt.decoder = tokenizers.decoders.ByteLevel()
    learnt.add_special_tokens(list(by_bytes.special_texts))
    learnt.train_from_iterator(texts, trainer)
    save_tokenizer(by_bytes, folder)
    learnt.save(str(folder / "tokenizer.json"))
    return str(folder)


# Qwen's prompt opens the reasoning. gpt-oss has channels, and its own ending for calls.
@pytest.fixture(
    scope="module", params=["qwen3_thinking_2507", pytest.param("gptoss", marks=pytest.mark.long)]
)
def served(request, tmp_path_factory):
    """A way to ask, the ports for as many calls as a turn can have, and the reasoning before them.
    gpt-oss's template drops that from a finished round, so a tiny model could not learn it."""
    both, thought = (["Cork"], None) if request.param == "gptoss" else (["Brest", "Cork"], "I ask.")
    examples = [*rows(["Brest"], thought), *rows(both, thought)]
    examples.append(examples[0] | {"tools": OTHER})  # A call that breaks the schema.
    folder = tmp_path_factory.mktemp("tools")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, examples)))
    source = real_templates()[request.param].read_text()
    experiment = Tiny(
        tokenizer=write_tokenizer(source, tmp_path_factory.mktemp("tokenizer")),
        train_files=str(folder / "rows.jsonl"),
        eval_files=None,
        seq_len=160,
        num_layers=2,
        model_dim=32,
        mlp_dim=64,
        learning_rate=0.01,
        num_train_steps=200,
        save_interval_steps=200,
        summary_interval_steps=50,
    )
    meshloop.train_and_evaluate(experiment, folder / "job")
    flags = "--model=Tiny", "--fdl.decode_slots=1", "--fdl.decode_context=256"
    with serving(*flags, f"--job_log_dir={folder / 'job'}") as server:
        yield functools.partial(ask, server.client.chat.completions), both, thought
        assert "Traceback" not in server.stop()


def ask(completions, messages, stream=False, **fields):
    call = {"model": "Tiny", "messages": messages, "tools": TOOLS, "temperature": 0} | fields
    if not stream:
        return completions.create(**call).choices
    state = ChatCompletionStreamState()
    for chunk in completions.create(**call, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices


def parts(choice):
    message = choice.message
    functions = [call.function for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_completes_a_round_of_calls(served, stream):
    ask, both, thought = served
    for ports in (["Brest"], both):
        messages = [question(ports)]
        [asking] = ask(messages, stream)
        calls = [("tide", {"port": port}) for port in ports]
        assert parts(asking) == (thought, None, calls, "tool_calls")
        assert len({call.id for call in asking.message.tool_calls}) == len(ports)
        messages.append(asking.message)
        for call, port in zip(asking.message.tool_calls, ports, strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": TIMES[port]})
        [answer] = ask(messages, stream)
        assert parts(answer) == ("Now I know.", f"At {TIMES[ports[-1]]}.", [], "stop")


def test_a_reply_that_is_cut_anywhere_is_the_same_streamed_or_not(served):
    ask = served[0]
    found = []
    while not found or found[-1][-1] == "length":
        [whole], [streamed] = (
            ask([question(["Brest"])], stream, max_tokens=len(found) + 1)
            for stream in (False, True)
        )
        found.append(parts(whole))
        assert parts(streamed) == found[-1]
    assert any("Brest" in (content or "") and not calls for _, content, calls, _ in found)


def test_the_choice_of_tools_is_enforced(served):
    ask, both, _ = served
    named = {"type": "function", "function": {"name": "now"}}
    assert parts(ask([question(both)], tool_choice=named)[0])[1:] == (
        None,
        [("now", {})],
        "tool_calls",
    )
    assert len(parts(ask([question(both)], parallel_tool_calls=False)[0])[2]) == 1
    assert not parts(ask([question(both)], tool_choice="none", max_tokens=40)[0])[2]

    assert parts(ask([question(["Brest"])], tools=OTHER)[0])[2] == [("tide", {"port": "Brest"})]
    fields = {"tools": OTHER, "tool_choice": "required", "temperature": 0.3, "n": 3, "seed": 0}
    whole, streamed = (
        [*map(parts, ask([question(["Brest"])], s, **fields))] for s in (False, True)
    )
    assert whole == streamed
    for _, content, calls, reason in whole:
        assert calls and (content, reason) == (None, "tool_calls")
        for _, arguments in calls:
            jsonschema.validate(arguments, OTHER[0]["function"]["parameters"])
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        ask([question(both)], tool_choice="required", extra_body={"min_tokens": 5})
