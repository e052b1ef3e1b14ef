"""The checks that come before any work on a request: its sender, its size and its nesting."""

import asyncio
import ipaddress
import json
import secrets
from typing import Any

from starlette.datastructures import URL
from starlette.requests import Request

from .protocol import Refusal

MAX_BODY_BYTES = 2**22
MAX_NESTING = 64
_SECONDS_FOR_A_BODY = 60


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_sender(request: Request, api_key: str | None) -> None:
    if api_key:
        given = request.headers.get("authorization", "").encode("latin-1")
        if not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")
        return
    # A page in the user's browser can reach loopback too, but its Host or Origin differs.
    names = (
        f"//{request.headers.get('host', 'localhost')}",
        request.headers.get("origin", "//localhost"),
    )
    try:
        is_local = all(is_loopback(URL(name).hostname) for name in names)
    except ValueError:
        is_local = False
    if not is_local:
        raise Refusal(403, "Without an API key, the Host and any Origin must be this machine.")


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The body exceeds {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body took over {_SECONDS_FOR_A_BODY} s to arrive.") from None
    return bytes(body)


def parse(body: bytes) -> Any:
    too_deep = Refusal(400, f"The body is nested more than {MAX_NESTING} deep.")
    try:
        content = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}") from None
    level = [content]
    for _ in range(MAX_NESTING):
        inside = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        level = [item for items in inside for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return content
