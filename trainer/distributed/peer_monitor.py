"""A connection from every process to the first, for news that cannot wait for a collective.

The system closes the connection of a process that dies, so the others learn of it at once. JAX
would leave them waiting for a heartbeat, and then abort them.
"""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Callable
from typing import IO, Any

from ..core.errors import RunError
from .cluster import Place

News = dict[str, Any]
_JOIN_SECONDS = 60


class PeerMonitor:
    """Tells each process at once when another fails or asks to stop."""

    def __init__(
        self, place: Place, exchange: Callable[[Any], list[Any]], hear: Callable[[News], None]
    ) -> None:
        """`hear` is called, from another thread, with what any other process tells. The loss of a
        process is told as `{"lost": its name}`."""
        self.name = f"process {place.index} on {socket.gethostname()}"
        self._hear, self._sending = hear, threading.RLock()
        self._peers: list[tuple[socket.socket, IO[bytes], str]] = []
        try:
            (self._join if place.index else self._welcome)(place, exchange)
        except OSError as error:
            raise RunError(f"The processes cannot reach {place.host}: {error}.") from None
        for peer in self._peers:
            peer[0].settimeout(None)
            threading.Thread(
                target=self._listen, args=peer, name="peer_monitor", daemon=True
            ).start()

    def tell(self, news: News, besides: socket.socket | None = None) -> None:
        with self._sending:
            for connection, _, _ in self._peers:
                if connection is not besides:
                    with contextlib.suppress(OSError):
                        connection.sendall(json.dumps(news).encode() + b"\n")

    def _welcome(self, place: Place, exchange: Callable[[Any], list[Any]]) -> None:
        """The port is open only until all have joined, and takes only those who know the secret."""
        both = not place.is_loopback and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in place.host else socket.AF_INET
        address, secret = (place.host if place.is_loopback else "", 0), secrets.token_hex()
        with socket.create_server(
            address, family=family, backlog=place.count, dualstack_ipv6=both
        ) as server:
            server.settimeout(_JOIN_SECONDS)
            exchange([server.getsockname()[1], secret, self.name])
            while len(self._peers) < place.count - 1:
                connection, _ = server.accept()
                connection.settimeout(5)
                lines = connection.makefile("rb")
                with contextlib.suppress(OSError):
                    said, _, name = lines.readline(1024).partition(b" ")
                    if secrets.compare_digest(said, secret.encode()):
                        self._peers.append((connection, lines, name.decode().strip()))

    def _join(self, place: Place, exchange: Callable[[Any], list[Any]]) -> None:
        port, secret, name = next(filter(None, exchange(None)))
        connection = socket.create_connection((place.host, port), _JOIN_SECONDS)
        connection.sendall(f"{secret} {self.name}\n".encode())
        self._peers.append((connection, connection.makefile("rb"), name))

    def _listen(self, connection: socket.socket, lines: IO[bytes], name: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            for news in map(json.loads, lines):
                self.tell(news, besides=connection)
                self._hear(news)
        self.tell({"lost": name}, besides=connection)
        self._hear({"lost": name})
