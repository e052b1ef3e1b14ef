"""Facts about the devices at hand, and the published figures of those that jobs are planned for."""

import functools
import pathlib
import re
from typing import Any, NamedTuple

import jax

USABLE_MEMORY = 0.9
"""The share of a device's memory that a job may take. NCCL and CUDA need room beside JAX."""


class Accelerator(NamedTuple):
    """A kind of GPU or TPU, with its published figures."""

    kind: str
    """JAX's exact name for it."""
    generation: float
    """A GPU's compute capability, or a TPU's version."""
    flops: float
    """Dense bfloat16 operations a second."""
    memory: int
    bandwidth: float
    """Bytes a second, to its memory."""
    cores: int = 1
    link: float = 0
    """Bytes a second that a GPU can send to others in its node."""
    network: float = 0
    """The same to other nodes, with one network card for each GPU."""

    @property
    def platform(self) -> str:
        return "tpu" if self.kind.startswith("TPU") else "gpu"

    @property
    def usable_memory(self) -> int:
        return int(self.memory * USABLE_MEMORY)


_GIB = 2**30
_A100, _H100 = (108, 300e9, 25e9), (132, 450e9, 50e9)
ACCELERATORS = {
    "a100-40gb": Accelerator("NVIDIA A100-SXM4-40GB", 8, 312e12, 40 * _GIB, 1555e9, *_A100),
    "a100": Accelerator("NVIDIA A100-SXM4-80GB", 8, 312e12, 80 * _GIB, 2039e9, *_A100),
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 9, 989e12, 79 * _GIB, 3350e9, *_H100),
    "h100-pcie": Accelerator("NVIDIA H100 PCIe", 9, 756e12, 79 * _GIB, 2000e9, 114, 64e9, 50e9),
    "h200": Accelerator("NVIDIA H200", 9, 989e12, 140 * _GIB, 4800e9, *_H100),
    "tpu-v4": Accelerator("TPU v4", 4, 275e12, 32 * _GIB, 1200e9, 2),
    "tpu-v5e": Accelerator("TPU v5 lite", 5, 197e12, 16 * _GIB, 819e9),
    "tpu-v5p": Accelerator("TPU v5", 5, 459e12, 95 * _GIB, 2765e9, 2),
    "tpu-v6e": Accelerator("TPU v6 lite", 6, 918e12, 32 * _GIB, 1640e9),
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
