"""Facts about the devices at hand."""

import functools
import pathlib
import re
from typing import Any, NamedTuple

import jax


class Accelerator(NamedTuple):
    """A kind of GPU or TPU, with its published figures."""

    kind: str
    """JAX's exact name for it."""
    flops: float
    """Dense bfloat16 operations a second."""
    memory: int


_GIB = 2**30
ACCELERATORS = {
    "a100-40gb": Accelerator("NVIDIA A100-SXM4-40GB", 312e12, 40 * _GIB),
    "a100": Accelerator("NVIDIA A100-SXM4-80GB", 312e12, 80 * _GIB),
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 989e12, 79 * _GIB),
    "h100-pcie": Accelerator("NVIDIA H100 PCIe", 756e12, 79 * _GIB),
    "h200": Accelerator("NVIDIA H200", 989e12, 140 * _GIB),
    "tpu-v4": Accelerator("TPU v4", 275e12, 32 * _GIB),
    "tpu-v5e": Accelerator("TPU v5 lite", 197e12, 16 * _GIB),
    "tpu-v5p": Accelerator("TPU v5", 459e12, 95 * _GIB),
    "tpu-v6e": Accelerator("TPU v6 lite", 918e12, 32 * _GIB),
}


def peak_flops(device_kind: str) -> float | None:
    return next((each.flops for each in ACCELERATORS.values() if each.kind == device_kind), None)


@functools.cache
def cpu_features() -> frozenset[str]:
    info = pathlib.Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.M)
    return frozenset(found[1].split() if found else ())


def memory(device: Any, free: bool = False) -> int:
    """Bytes. Simulated CPU devices share the machine's."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - free * stats["bytes_in_use"]
    import psutil

    machine = psutil.virtual_memory()
    return (machine.available if free else machine.total) // jax.local_device_count()
