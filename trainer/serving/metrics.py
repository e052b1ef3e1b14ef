"""The server's Prometheus metrics."""

from collections.abc import Callable

import prometheus_client as prometheus

from ..inference.scheduler import Scheduler
from .worker import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OF_SCHEDULERS: dict[str, tuple[str, Callable[[Scheduler], int]]] = {
    "sequences_running": ("Sequences in a slot.", lambda each: len(each.running)),
    "sequences_waiting": (
        "Sequences that wait for a slot or pages.",
        lambda each: len(each.waiting),
    ),
    "pages_used": (
        "Pages that sequences hold.",
        lambda each: sum(len(pool.holders) for pool in each.pools),
    ),
    "pages": ("Pages in the pool.", lambda each: sum(pool.num_pages for pool in each.pools)),
}


class ServerMetrics:
    """The counters and histograms behind /metrics."""

    def __init__(self, worker: Worker) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "meshloop", "registry": self.registry}
        self.requests = prometheus.Counter(
            "requests",
            "Requests by HTTP status; 499 means that the client left.",
            ["status"],
            **own,
        )
        self.tokens = prometheus.Counter(
            "tokens", "Tokens of prompts and of completions.", ["kind"], **own
        )
        self.first_reply = prometheus.Histogram(
            "time_to_first_token_seconds",
            "Time to a stream's first event.",
            buckets=_SECONDS,
            **own,
        )
        self.duration = prometheus.Histogram(
            "request_seconds", "Duration of answered requests.", buckets=_SECONDS, **own
        )
        prometheus.Gauge("checkpoint_step", "The step being served.", **own).set_function(
            lambda: worker.step
        )
        for name, (text, read) in _OF_SCHEDULERS.items():
            prometheus.Gauge(name, text, **own).set_function(
                lambda read=read: sum(map(read, worker.generator.schedulers))  # type: ignore[misc]
            )
