"""A chat call as the server prepares it and reads its reply, without an engine."""

import importlib.metadata
import itertools
import json
import re

import numpy as np
from meshloop.trainer.data.text.chat_template import template_of
from meshloop.trainer.data.text.conversation import Conversation
from meshloop.trainer.inference.requests import Request
from meshloop.trainer.inference.settings import Sampling
from meshloop.trainer.inference.text_stream import TextStream
from meshloop.trainer.serving.chat import ChatTurn
from meshloop.trainer.serving.protocol import Chat
from text_support import byte_tokenizer

MARKER = r"<[｜|][^<>\s'\"{}]+>|<[a-z_/]+\|?>|\[/?[A-Z_]+\]"
QUESTION = {"role": "user", "content": "When is high water?"}
# It writes calls and reasoning with markers of its own, which only probing can find.
TEMPLATE = (
    "{% for tool in tools or [] %}<|tool|>{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<|muse|>\n{{ m.reasoning_content }}\n<|mused|>\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<|use|>{{ call.function | tojson }}<|used|>{% endfor %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if muse %}<|muse|>\n{% endif %}{% endif %}"
)


def tool(name, required=(), **properties):
    described = {key: schema | {"description": "A value."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    parameters["additionalProperties"] = False
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "tide",
        ["port"],
        port={"type": "string", "maxLength": 6},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    tool("tide_unit", ["unit"], unit={"type": "string", "enum": ["m", "ft"]}),
    tool("now"),
]


def real_templates():
    """Those that the installed TRL ships, by name."""
    try:
        folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    except importlib.metadata.PackageNotFoundError:
        return {}
    paths = sorted(folder.glob("*.jinja"))
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


def tokenizer_for(source, markers="special"):
    """The template's markers are special tokens, other added tokens, or plain text."""
    found = sorted({*re.findall(MARKER, source), "<s>", "</s>"})
    if "<|constrain|>" not in found and "<|channel|>" in found:
        found.append("<|constrain|>")
    special = found if markers == "special" else ["<s>", "</s>"]
    added = [text for text in found if markers == "added" and text not in special]
    return byte_tokenizer(source, special, added, bos_token="<s>", eos_token="</s>")


class Asked:
    def __init__(self, tokenizer, **fields):
        call = Chat.read({"messages": [QUESTION]} | fields)
        self.tokenizer, self.turn = tokenizer, ChatTurn(call, tokenizer)
        template = template_of(tokenizer)
        self.prompt, literal = template.prompt(Conversation.of_row(self.turn.row()), None)
        ending = [template.stop] if isinstance(template.stop, int) else []
        sampling = Sampling().but(
            eos_ids=[*tokenizer.eos_ids, *ending], json_schema=call.settings()["json_schema"]
        )
        tokens = tokenizer.encode_chat(self.prompt, literal)[0]
        self.request = self.turn.constrain(Request(tokens, sampling, (0,)))

    def parse(self, pieces):
        """The reasoning, the content, and each call's name and arguments."""
        parser = self.turn.parser(self.request)
        parts = [parser.feed(piece, False) for piece in pieces] + [parser.feed("", True)]
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls

    def pieces(self, tokens):
        """As the engine's thread decodes them."""
        request = self.request
        stops = request.sampling.stop_strings
        stream = TextStream(self.tokenizer, request.prompt, stops, True, "", request.markers)
        tokens = itertools.takewhile(lambda token: token not in request.sampling.eos_ids, tokens)
        return [*(stream.add(token) for token in tokens if not stream.stopped), stream.flush()]

    def read(self, text):
        """What `text` parses to, which must be the same by tokens and at every split."""
        found = self.parse(self.pieces(self.tokenizer.encode(text)))
        assert self.parse(text) == found
        for at in range(len(text) + 1):
            assert self.parse([text[:at], text[at:]]) == found
        return found

    def allows(self, text):
        grammar = self.request.grammar.copy()
        for token in [*self.tokenizer.encode(text), self.tokenizer.eos_ids[0]]:
            if not np.unpackbits(grammar.allowed(), bitorder="little")[token]:
                return False
            grammar.advance(token)
        return True

    def sample(self, chance):
        """A random walk through the grammar, which favours markers and signs so that it ends."""
        grammar, tokens = self.request.grammar.copy(), []
        liked = {*self.tokenizer.encode("\"'}]),<>/|_\n"), *self.tokenizer.added_ids.values()}
        while len(tokens) < 2000:
            allowed = np.flatnonzero(np.unpackbits(grammar.allowed(), bitorder="little")).tolist()
            tokens += chance.choices(allowed, [30 if token in liked else 1 for token in allowed])
            if grammar.advance(tokens[-1]) or tokens[-1] in self.request.sampling.eos_ids:
                assert not grammar.error
                return tokens
        return None
