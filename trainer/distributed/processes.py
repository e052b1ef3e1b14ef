"""Agreement between the processes of one job. With a single process, each call is trivial."""

import atexit
import collections
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from ml_collections import ConfigDict

from ..core import console
from ..core.errors import UserError
from .cluster import Place, allotted_platform
from .peer_monitor import News, PeerMonitor

_WAIT_MILLISECONDS = 7 * 24 * 3600 * 1000  # A dead peer is noticed by other means.
_rounds: collections.Counter[str] = collections.Counter()
_monitor: PeerMonitor | None = None
_finished, _leaving = threading.Event(), threading.RLock()

stop_listeners: list[Callable[[], None]] = []
"""Called in another thread when another process has called `ask_all_to_stop`."""


def connect(place: Place | None, runtime: ConfigDict) -> None:
    """Joins the job's other processes, if there are any. It must come before any use of JAX."""
    global _monitor
    if place and place.count > 1 and not jax.distributed.is_initialized():
        if place.index:
            console.mute()
        console.say(f"Waiting for {place.count} processes at {place.address}")
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        jax.distributed.initialize(
            place.address,
            place.count,
            place.index,
            place.gpus,
            cluster_detection_method="deactivate",
            coordinator_bind_address=place.address if place.is_loopback else None,
            initialization_timeout=runtime.connect_timeout_seconds,
            heartbeat_timeout_seconds=runtime.heartbeat_timeout_seconds,
            shutdown_timeout_seconds=30,
        )
        _monitor = PeerMonitor(place, functools.partial(exchange, "peer_monitor"), _hear)
        atexit.register(_finish)
    if jax.process_count() > 1 and not _monitor:
        raise UserError(
            f"JAX has {jax.process_count()} processes that meshloop did not connect. Give each "
            "--server_addr, --num_hosts and --host_idx, and leave jax.distributed to meshloop."
        )
    wanted = runtime.expected_platform or allotted_platform(os.environ)
    if wanted and wanted != jax.default_backend():
        extra, way_out = "cuda" if wanted == "gpu" else "tpu", ""
        if not runtime.expected_platform:
            way_out = " To run on the CPU all the same, set JAX_PLATFORMS=cpu."
        raise UserError(
            f"The job should run on a {wanted.upper()}, but JAX found none. Is the {extra} extra "
            f"installed?{way_out}"
        )
    if runtime.expected_devices and runtime.expected_devices != jax.device_count():
        raise UserError(
            f"The job should have {runtime.expected_devices} devices, but JAX found "
            f"{jax.device_count()} ({jax.default_backend()}). Is the cuda or tpu extra installed?"
        )


def ask_all_to_stop() -> None:
    if _monitor:
        _monitor.tell({"stop": True})


def leave(reason: str, status: int) -> NoReturn:
    """Ends this process and all the others at once. Every file is written to survive that."""
    with _leaving:
        if _monitor:
            _monitor.tell({"left": _monitor.name, "reason": reason, "status": status})
        _exit(reason, status)


def _exit(reason: str, status: int) -> NoReturn:
    with _leaving:
        try:
            os.write(2, f"meshloop: {reason}\n".encode(errors="replace"))
            sys.stdout.flush()
        finally:
            os._exit(status)


def _hear(news: News) -> None:
    if _finished.is_set():
        return
    if "left" in news:
        _exit(f"leaving with {news['left']}: {news['reason']}", news["status"])
    if "lost" in news:
        _exit(f"{news['lost']} died. Relaunch to go on from the last checkpoint.", 1)
    for listener in stop_listeners:
        listener()


def _finish() -> None:
    if error := getattr(sys, "last_value", None):  # A script that called meshloop has crashed.
        leave(f"{type(error).__name__}: {error}", getattr(error, "exit_status", 1))
    exchange("exit")
    _finished.set()


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange(topic: str, value: Any = None) -> list[Any]:
    """Every process's JSON `value`, in order. It waits for all of them, and uses no device, so a
    background thread may call it under a topic of its own."""
    if jax.process_count() == 1:
        return [value]
    from orbax.checkpoint import multihost

    client = multihost.get_jax_distributed_client()
    _rounds[topic] += 1
    folder = f"meshloop/{topic}/{_rounds[topic]}"
    client.key_value_set(f"{folder}/{jax.process_index()}", json.dumps(value))
    keys = [f"{folder}/{index}" for index in range(jax.process_count())]
    found = [json.loads(client.blocking_key_value_get(key, _WAIT_MILLISECONDS)) for key in keys]
    if is_leader() and _rounds[topic] > 1:  # All have reached this round, so read the last.
        client.key_value_delete(f"meshloop/{topic}/{_rounds[topic] - 1}/")
    return found


def on_leader[T](work: Callable[[], T], topic: str = "main") -> T:
    """Runs `work` in the first process only, and gives all of them its JSON result."""
    if jax.process_count() == 1:
        return work()
    try:
        outcome: list[Any] = [work() if is_leader() else None, None]
    except UserError as error:
        outcome = [None, str(error)]
    result, mistake = exchange(topic, outcome)[0]
    if mistake:
        raise UserError(mistake)
    return result
