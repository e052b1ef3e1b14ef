"""Handles one HTTP request: reads it, submits it to the engine, and sends the reply."""

import asyncio
import json
import time
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import UserError
from ..core.protocols import Record
from ..data.text.tokenizers import Tokenizer
from ..inference.generator import TextGenerator
from ..inference.scheduler import ContextExceeded
from . import gate
from .chat import ChatTurn
from .protocol import ApiRequest, Chat, Refusal
from .replies import Reply
from .service import Service
from .worker import Order

_COMPLETION_TOKENS = 16  # OpenAI's default.
_SECONDS_FOR_A_READER = 60
_PART_BYTES = 2**18
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response that reads its own request, so that one `finally` releases all that it holds."""

    def __init__(self, service: Service, kind: type[ApiRequest]) -> None:
        super().__init__()
        self._service, self._kind, self._began = service, kind, time.monotonic()
        self._sequences, self._is_streaming = 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status = send, 500
        self._service.open_requests += 1
        try:
            self._reserve(1)
            body = await gate.read_body(Request(scope, receive))
            api_request = await asyncio.to_thread(lambda: self._kind.read(gate.parse(body)))
            self._service.check_model(api_request.model)
            self._reserve(len(api_request.prompts()) * api_request.n)
            is_answered = False
            while not is_answered:
                generator = self._service.worker.generator
                requests, turn = await asyncio.to_thread(self._prepare, api_request, generator)
                is_answered = await self._answer(
                    api_request, requests, turn, generator.tokenizer, receive
                )
            status = 200
            self._service.metrics.duration.observe(time.monotonic() - self._began)
        except ClientDisconnect, TimeoutError:
            status = 499
        except Refusal as refusal:
            status = refusal.status
            if self._is_streaming:
                await self._write([refusal.body], last=True)
            else:
                await error_response(refusal)(scope, receive, send)
        finally:
            self._service.open_requests -= 1
            self._service.sequences -= self._sequences
            self._service.metrics.requests.labels(status).inc()

    def _reserve(self, count: int) -> None:
        """Makes `count` this request's share of the server's queue."""
        service = self._service
        if service.sequences - self._sequences + count > service.max_sequences:
            status = 400 if count > service.max_sequences else 429
            message = f"The server holds at most {service.max_sequences} sequences at once."
            raise Refusal(status, message, code="queue_full")
        service.sequences += count - self._sequences
        self._sequences = count

    def _prepare(
        self, api_request: ApiRequest, generator: TextGenerator
    ) -> tuple[list[Any], ChatTurn | None]:
        """Runs outside the engine's thread, since templates, tokenizers and schemas are slow."""
        given = {name: value for name, value in api_request.settings().items() if value is not None}
        settings = self._service.defaults | given
        if not settings["logprobs"]:
            settings.pop("logprobs_as_sampled", None)
        fills_context = api_request.is_chat and "max_new_tokens" not in settings
        least = max(settings.get("min_new_tokens", 0), 1 if fills_context else _COMPLETION_TOKENS)
        settings.setdefault("max_new_tokens", least)
        try:
            if api_request.stream:
                generator.require_streams()
            turn = (
                ChatTurn(api_request, generator.tokenizer)
                if isinstance(api_request, Chat)
                else None
            )
            requests = [
                generator.prepare(0, settings | prompt | {"seed": api_request.seed_value()})
                for prompt in ([turn.row()] if turn else api_request.prompts())
            ]
            requests = [turn.constrain(requests[0])] if turn else requests
        except UserError as error:
            if isinstance(error, ContextExceeded):  # Clients look for this code, and then trim.
                field = "messages" if api_request.is_chat else "prompt"
                raise Refusal(400, str(error), field, "context_length_exceeded") from None
            raise Refusal(400, str(error)) from None
        engine = generator.schedulers[0].engine
        for request in requests if fills_context else ():
            room = engine.longest_sequence - len(request.prompt)
            request.sampling.max_new_tokens = max(room, least)
        return requests, turn

    async def _answer(
        self,
        api_request: ApiRequest,
        requests: list[Any],
        turn: ChatTurn | None,
        tokenizer: Tokenizer,
        receive: Receive,
    ) -> bool:
        """Returns False, having sent nothing, if the tokenizer was replaced meanwhile."""
        service, loop = self._service, asyncio.get_running_loop()
        arrivals: asyncio.Queue[list[tuple[int, Record]] | None] = asyncio.Queue()

        def deliver(updates: list[tuple[int, Record]]) -> None:
            if not order.is_cancelled:
                loop.call_soon_threadsafe(arrivals.put_nowait, updates)

        order = Order(requests, tokenizer, api_request.stream, deliver)
        reply = Reply(api_request, requests, turn, service.names[0], tokenizer)
        # After the body, the only message is that the client has left.
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: arrivals.put_nowait(None))
        service.worker.submit(order)
        try:
            open_choices, choices = self._sequences, dict[int, Record]()
            while open_choices:
                updates = await arrivals.get()
                if updates is None or leaving.done():
                    raise ClientDisconnect
                if order.is_outdated:
                    reply.prompt_tokens = 0
                    return False
                for error in (record["error"] for _, record in updates if "error" in record):
                    raise Refusal(400 if "JSON schema" in error else 500, error)
                open_choices -= sum(bool(record["finish_reason"]) for _, record in updates)
                if api_request.stream:
                    await self._write([reply.body([piece], order.step, False) for piece in updates])
                else:
                    choices.update(updates)
            if api_request.stream:
                usage = [
                    reply.body([], order.step, True)
                ] * api_request.stream_options.include_usage
                await self._write(usage, last=True)
            else:
                content = await asyncio.to_thread(
                    lambda: json.dumps(reply.body(sorted(choices.items()), order.step, True))
                )
                await self._send_whole(content.encode())
            return True
        finally:
            order.is_cancelled = True
            leaving.cancel()
            service.metrics.tokens.labels("prompt").inc(reply.prompt_tokens)
            service.metrics.tokens.labels("completion").inc(reply.completion_tokens)

    async def _send_whole(self, body: bytes) -> None:
        """Sends it in parts, so that a client that does not read times out and frees the memory."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for at in range(0, len(body), _PART_BYTES):
            await self._send_part(body[at : at + _PART_BYTES], at + _PART_BYTES >= len(body))

    async def _send_part(self, body: bytes, last: bool) -> None:
        self._service.blocked_requests += 1
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_READER):
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not last}
                )
        finally:
            self._service.blocked_requests -= 1

    async def _write(self, events: list[Record], last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self._service.metrics.first_reply.observe(time.monotonic() - self._began)
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        lines = [*map(json.dumps, events), *["[DONE]"] * last]
        body = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send_part(body, last)


def error_response(refusal: Refusal) -> Response:
    headers = {"retry-after": "1"} if refusal.status == 429 else None
    return Response(json.dumps(refusal.body), refusal.status, headers, "application/json")
