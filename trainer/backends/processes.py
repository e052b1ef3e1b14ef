"""Agreement between the processes of one job. With a single process, each call is trivial."""

import collections
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from ..core import console
from ..core.errors import UserError

T = TypeVar("T")
_WAIT_MILLISECONDS = 24 * 3600 * 1000  # A dead peer is noticed by its heartbeat, not by this.
_rounds: collections.Counter[str] = collections.Counter()


def connect(server_addr: str | None, num_hosts: int | None, host_idx: int | None) -> None:
    given = [value is not None for value in (server_addr, num_hosts, host_idx)]
    if not any(given) or jax.distributed.is_initialized():
        return
    if server_addr is None or num_hosts is None or host_idx is None:
        raise UserError("--server_addr, --num_hosts and --host_idx go together: give all three.")
    if not 0 <= host_idx < num_hosts:
        raise UserError(
            f"--host_idx ({host_idx}) must be from 0 to --num_hosts - 1 ({num_hosts - 1})."
        )
    jax.distributed.initialize(
        server_addr,
        num_hosts,
        host_idx,
        cluster_detection_method="deactivate",
        coordinator_bind_address=server_addr,
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=30,
    )
    if host_idx:
        console.mute()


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


def on_leader(work: Callable[[], T], topic: str = "main") -> T:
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
