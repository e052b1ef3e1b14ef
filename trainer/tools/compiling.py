"""`inspect --compile`: the training step and the decoding step, as a compiler makes them."""

import collections
import re
from typing import Any

from ..core import console
from ..core.hardware import Accelerator
from ..core.protocols import Record
from . import roofline
from .hlo import Program
from .topology import Topology

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu", "cpu": "cpu"}


def measure(traced: Any, topology: Topology, gpu: Accelerator | None, devices: int) -> Record:
    """With a `gpu`, also the least time that it could take."""
    platform = _PLATFORMS[topology.compiler or topology.target.platform]
    lowered = traced.lower(lowering_platforms=(platform,))
    if topology.compiler is None:
        calls = collections.Counter(re.findall(r"custom_call @(\w+)", lowered.as_text()))
        return {"peak_bytes": None, "custom_calls": dict(calls), "collective_bytes": None}
    compiled = lowered.compile(topology.options)
    memory, program = compiled.memory_analysis(), Program(compiled.as_text())
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    facts = {"peak_bytes": held + memory.temp_size_in_bytes, **roofline.contents(program, devices)}
    if gpu and topology.compiler == "gpu":
        used = 1 / topology.mesh.shape["expert"]
        facts["least_seconds"] = roofline.least_seconds(program, gpu, devices, used)
    return facts


def report(title: str, facts: Record) -> str:
    size = console.format_bytes
    calls = ", ".join(f"{count} x {name}" for name, count in facts["custom_calls"].items())
    if facts["peak_bytes"] is None:
        return f"{title} lowers. Kernels in its text: {calls or 'none'}."
    peak = facts["peak_bytes"]
    lines = [
        f"{title} takes {size(peak)} on each ({peak:,} bytes).",
        f"Kernels: {calls or 'none'}.",
    ]
    if rows := [[kind, n, size(sent)] for kind, (n, sent) in facts["collectives"].items()]:
        by_dtype = ", ".join(f"{size(n)} of {t}" for t, n in facts["collective_bytes"].items())
        lines += [console.table([["Collective", "In a step", "Sent by a device"], *rows])]
        lines += [f"In all: {by_dtype}."]
    if "mfu_bound" in facts:
        parts = facts["least_seconds"]
        lines.append(
            f"At the published rates: {parts['arithmetic']:.3g} s of arithmetic, "
            f"{parts['memory']:.3g} s of further memory traffic and {parts['collectives']:.3g} s "
            f"of waiting for collectives. That bounds MFU at {facts['mfu_bound']:.0%}."
        )
    return "\n".join(lines)
