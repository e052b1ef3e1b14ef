"""Facts about the devices at hand."""

import functools
import pathlib
import re
from typing import Any

import jax

# Dense bfloat16 operations a second, by JAX's exact device kind.
_PEAK_FLOPS = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
}


def peak_flops(device_kind: str) -> float | None:
    return _PEAK_FLOPS.get(device_kind)


@functools.cache
def cpu_features() -> frozenset[str]:
    info = pathlib.Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.M)
    return frozenset(found[1].split() if found else ())


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def free_memory(device: Any) -> int:
    """Bytes. Simulated CPU devices share the machine's."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    import psutil

    return psutil.virtual_memory().available // jax.local_device_count()


def is_ampere_or_later() -> bool:
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return bool(re.fullmatch(r"\d+\.\d+", capability)) and float(capability) >= 8


def resolve_dtype(dtype: str) -> str:
    """`auto` is bfloat16 where the hardware multiplies it natively; emulated, it is slower."""
    if dtype != "auto":
        return dtype
    if on_cpu():
        native = bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
    else:
        native = jax.default_backend() == "tpu" or is_ampere_or_later()
    return "bfloat16" if native else "float32"
