"""The hardware that a program is traced for. It is the only thing that chooses a kernel's form."""

import dataclasses
import re
from contextlib import AbstractContextManager
from typing import Any, Self

import jax

from ..core import hardware

# JAX keys its caches by this, so a function traced for one target is never reused for another.
_chosen = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device, and what it can do."""

    platform: str
    """`cpu`, `gpu` or `tpu`."""
    has_bfloat16: bool
    """Whether it multiplies bfloat16 natively. Emulated, that is slower than float32."""
    has_cudnn_attention: bool = False

    @classmethod
    def of(cls, device: Any) -> Self:
        if device.platform == "cpu":
            return cls("cpu", bool(hardware.cpu_features() & {"avx512_bf16", "amx_bf16"}))
        capability = getattr(device, "compute_capability", "")
        is_ampere = bool(re.fullmatch(r"\d+\.\d+", capability)) and float(capability) >= 8
        return cls(device.platform, is_ampere or device.platform == "tpu", is_ampere)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


ANY_ACCELERATOR = Target("gpu", has_bfloat16=True)
"""For planning a job: an accelerator's sizes, with the kernels' portable forms."""


def current() -> Target:
    return _chosen.value or Target.of(jax.local_devices()[0])


def use(target: Target) -> AbstractContextManager[Any]:
    return _chosen(target)


def resolve_dtype(dtype: str) -> str:
    """`auto` is bfloat16 where the hardware has it."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if current().has_bfloat16 else "float32"
