"""The routes, and the server that runs them."""

import asyncio
import os
import signal
import socket
import time
from typing import Any

import fastapi
import prometheus_client
import uvicorn
from starlette.exceptions import HTTPException

from ..core.errors import UserError
from . import gate
from .exchange import Exchange, error_response
from .protocol import Chat, Completion, Refusal
from .service import Service

KEY_VARIABLE = "MESHLOOP_API_KEY"
_SECONDS_FOR_LAST_READERS = 5


def bind(host: str, port: int) -> socket.socket:
    """Binds the port before the model loads, so that a mistake shows at once. It does not listen
    yet."""
    if not (gate.is_loopback(host) or os.environ.get(KEY_VARIABLE)):
        raise UserError(
            f"Other machines could reach --host={host}. Set {KEY_VARIABLE} to a secret that "
            "clients must send."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY only on a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    return listener


def make_app(service: Service) -> fastapi.FastAPI:
    key, started = os.environ.get(KEY_VARIABLE), int(time.time())
    model = {"id": service.names[0], "object": "model", "created": started, "owned_by": "meshloop"}

    async def check_sender(request: fastapi.Request) -> None:
        gate.check_sender(request, key)

    app = fastapi.FastAPI(openapi_url=None)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(check_sender)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def metrics() -> fastapi.Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return model

    @guarded.post("/v1/completions")
    async def complete() -> fastapi.Response:
        return Exchange(service, Completion)

    @guarded.post("/v1/chat/completions")
    async def chat() -> fastapi.Response:
        return Exchange(service, Chat)

    async def refuse(request: fastapi.Request, error: Exception) -> fastapi.Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}.")
        return error_response(
            error if isinstance(error, Refusal) else Refusal(500, "The server failed.")
        )

    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(guarded)
    return app


def make_server(service: Service, shutdown_seconds: float) -> uvicorn.Server:
    """At a signal it stops listening, and returns once the running requests have ended, or
    else after `shutdown_seconds`."""
    quiet: Any = {"log_level": "error", "access_log": False, "lifespan": "off"}
    config = uvicorn.Config(make_app(service), timeout_keep_alive=75, **quiet)
    return _Server(config, service, shutdown_seconds)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, shutdown_seconds: float) -> None:
        super().__init__(config)
        self._service, self._shutdown_seconds = service, shutdown_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drops clients that do not read, for which uvicorn would wait for ever."""
        closing = asyncio.ensure_future(super().shutdown(sockets))
        service, began = self._service, time.monotonic()
        last_active = began
        while not (await asyncio.wait([closing], timeout=0.1))[0]:
            now = time.monotonic()
            if service.open_requests > service.blocked_requests:
                last_active = now
            deadline = min(began + self._shutdown_seconds, last_active + _SECONDS_FOR_LAST_READERS)
            if now > deadline or self.force_exit:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await closing

    def handle_exit(self, sig: int, frame: Any) -> None:
        """Unlike uvicorn's, it does not raise the signal again. A second Ctrl-C exits at once."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
