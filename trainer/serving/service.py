"""The state that all of a server's requests share."""

import dataclasses

from ..core.protocols import Record
from .metrics import ServerMetrics
from .protocol import Refusal
from .worker import Worker


@dataclasses.dataclass
class Service:
    """The engine's worker, the server's settings, and counts of the work under way."""

    worker: Worker
    metrics: ServerMetrics
    names: list[str]
    """The model's name, then others that it answers to."""
    defaults: Record
    """Sampling knobs for what a request leaves out."""
    max_sequences: int
    sequences: int = 0
    open_requests: int = 0
    blocked_requests: int = 0
    """Open requests that are waiting for their client to read."""

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"This server has the model '{self.names[0]}', not '{name:.200}'."
            raise Refusal(404, message, "model", "model_not_found")
