"""The generator's records in the shapes that OpenAI's clients read."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from ..core.protocols import Record
from ..data.text.tokenizers import Tokenizer
from ..inference.grammar import vocabulary
from ..inference.reply_parser import Parts, ReplyParser
from ..inference.requests import Request
from .chat import ChatTurn, new_call_id
from .protocol import ApiRequest, Completion

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class Reply:
    """Builds one request's response: a single body, or a chunk for each piece of a stream."""

    def __init__(
        self,
        api_request: ApiRequest,
        requests: Sequence[Request],
        turn: ChatTurn | None,
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._api_request, self._requests, self._tokenizer = api_request, requests, tokenizer
        self._turn, self._messages = turn, dict[int, _Message]()
        self._echoes = (
            api_request.prompts()
            if isinstance(api_request, Completion) and api_request.echo
            else None
        )
        self._offsets: dict[int, int] = {}
        self.prompt_tokens = sum(len(request.source or request.prompt) for request in requests)
        self.completion_tokens = 0
        chat = "chat.completion.chunk" if api_request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if api_request.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if api_request.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def body(self, records: Sequence[tuple[int, Record]], step: int, with_usage: bool) -> Record:
        make = self._message if self._api_request.is_chat else self._completion
        choices = [
            {"index": index, "finish_reason": record["finish_reason"], **make(index, record)}
            for index, record in records
        ]
        self.completion_tokens += sum(len(record["tokens"]) for _, record in records)
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return self._head | {
            "system_fingerprint": f"step-{step}",
            "choices": choices,
            "usage": usage | {"total_tokens": sum(usage.values())} if with_usage else None,
        }

    def _message(self, index: int, record: Record) -> Record:
        assert self._turn
        if index not in self._messages:
            parser = self._turn.parser(self._requests[0])
            self._messages[index] = _Message(parser, self._turn.may_call, self._api_request.stream)
        logprobs = None

        def entry(token: int, logprob: float) -> Record:
            described = {"token": self._name(token), "bytes": list(self._bytes(token))}
            return described | {"logprob": max(logprob, _MIN_LOGPROB)}

        if "logprobs" in record:
            content = [
                entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, top))}
                for token, logprob, top in _scored(record["tokens"], record)
            ]
            logprobs = {"content": content, "refusal": None}
        return self._messages[index].advance(record) | {"logprobs": logprobs}

    def _completion(self, index: int, record: Record) -> Record:
        text, offset = record["text"], self._offsets.get(index, 0)
        logprobs: dict[str, list[Any]] | None = None
        rows = _scored(record["tokens"], record)
        if self._echoes and index not in self._offsets:
            given = self._echoes[index // self._api_request.n]["prompt"]
            text = (given if isinstance(given, str) else self._tokenizer.decode(given)) + text
            prompt = self._requests[index // self._api_request.n].prompt
            rows = _scored(prompt, record, "prompt_") + rows
        if "logprobs" in record:
            logprobs = {
                name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            }
            for token, logprob, top in rows:
                scored = None if logprob is None else self._by_name([*top, (token, logprob)])
                cells = self._name(token), logprob and max(logprob, _MIN_LOGPROB), scored, offset
                for column, cell in zip(logprobs.values(), cells, strict=True):
                    column.append(cell)
                if not vocabulary(self._tokenizer).is_special_token(token):
                    # Offsets count characters, so UTF-8's continuation bytes add nothing.
                    offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))
        self._offsets[index] = offset
        return {"text": text, "logprobs": logprobs}

    def _by_name(self, pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in pairs:
            named.setdefault(self._name(token), max(logprob, _MIN_LOGPROB))
        return named

    def _bytes(self, token: int) -> bytes:
        known = token < self._tokenizer.vocab_size
        return vocabulary(self._tokenizer).decode_bytes([token]) if known else b""

    def _name(self, token: int) -> str:
        """A part of a character is spelt as OpenAI spells it."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


class _Message:
    """One choice of a chat. Its streamed deltas add up to the unstreamed message."""

    def __init__(self, parser: ReplyParser | None, may_call: bool, streams: bool) -> None:
        self._parser, self._may_call, self._streams = parser, may_call, streams
        self._is_first, self._has_content = True, False

    def advance(self, record: Record) -> Record:
        reason, parts = record["finish_reason"], Parts("", record["text"], [])
        if self._parser:
            parts = self._parser.feed(record["text"], is_last=bool(reason))
        message: Record = {"role": "assistant"} if self._is_first else {}
        self._is_first, self._has_content = False, self._has_content or bool(parts.content)
        # Calls without an answer have no content, rather than an empty one.
        may_be_null = self._may_call and not self._has_content and (parts.calls or not reason)
        message["content"] = None if may_be_null else parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:  # They all come with the last piece.
            message["tool_calls"] = [
                {"id": new_call_id(), "type": "function", "function": call._asdict()}
                | ({"index": index} if self._streams else {})
                for index, call in enumerate(parts.calls)
            ]
            reason = "tool_calls" if reason == "stop" else reason
        return {"delta" if self._streams else "message": message, "finish_reason": reason}


def _scored(tokens: Sequence[int], record: Record, prefix: str = "") -> list[tuple[int, Any, Any]]:
    """Each token with its log-probability and its likeliest alternatives, if the record has any."""
    tops = record.get(f"{prefix}top_logprobs") or itertools.repeat(())
    return list(zip(tokens, record.get(f"{prefix}logprobs", ()), tops, strict=False))
