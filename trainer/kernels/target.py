"""The hardware that a program is traced for. It is the only thing that chooses a kernel's form."""

import dataclasses
import functools
import re
from contextlib import AbstractContextManager
from typing import Any, Self

import jax

from ..core import console, hardware
from ..core.errors import UserError
from .cpu import convention
from .cpu.tiles import INSTRUCTION_SETS, InstructionSet

# JAX keys its caches by this, so a function traced for one target is never reused for another.
_chosen = jax.make_user_context(None)
_FIRST_GENERATION_WITH: dict[str, dict[str, float]] = {
    "gpu": {"int8": 7.5, "fp8": 8.9},
    "tpu": {"int8": 4, "fp8": 7},
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device, and what it can do."""

    platform: str
    """`cpu`, `gpu` or `tpu`."""
    has_bfloat16: bool
    """Whether it multiplies bfloat16 natively. Emulated, that is slower than float32."""
    kind: str = ""
    generation: float = 0
    """An NVIDIA GPU's compute capability, or a TPU's version. With 0, kernels are portable."""
    has_cudnn: bool = True
    instruction_set: InstructionSet | None = None
    """That of a CPU for which we have kernels."""

    @classmethod
    def of(cls, device: Any) -> Self:
        if device.platform == "cpu":
            has_bfloat16 = bool(hardware.cpu_features() & {"avx512_bf16", "amx_bf16"})
            return cls("cpu", has_bfloat16, instruction_set=_instruction_set())
        is_tpu, kind = device.platform == "tpu", device.device_kind
        found = re.search(r"\d+" if is_tpu else r"^\d+\.\d+$", _version_of(device))
        generation = float(found[0]) if found else 0
        return cls(device.platform, is_tpu or generation >= 8, kind, generation)

    @classmethod
    def named(cls, accelerator: hardware.Accelerator) -> Self:
        return cls(accelerator.platform, True, accelerator.kind, accelerator.generation)

    def multiplies(self, precision: str) -> bool:
        return self.generation >= _FIRST_GENERATION_WITH.get(self.platform, {}).get(precision, 0)

    def portable(self) -> Self:
        """The same hardware, with every kernel's reference."""
        return dataclasses.replace(self, generation=0, instruction_set=None)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def branches_on_the_host(self) -> bool:
        """Whether each condition or loop that depends on data makes the device wait."""
        return self.platform == "gpu"


@functools.cache
def _instruction_set() -> InstructionSet | None:
    found = next((x for x in INSTRUCTION_SETS if x.features <= hardware.cpu_features()), None)
    if found and convention.has_changed():
        _fall_back("the CPU", "this JAX calls foreign functions in another way")
        return None
    return found


def _version_of(device: Any) -> str:
    is_tpu = device.platform == "tpu"
    return device.device_kind if is_tpu else str(getattr(device, "compute_capability", ""))


ANY_ACCELERATOR = Target("gpu", has_bfloat16=True)
"""An accelerator's sizes and dtypes, with the kernels' portable forms."""


def current() -> Target:
    return _chosen.value or Target.of(jax.local_devices()[0])


def use(target: Target) -> AbstractContextManager[Any]:
    return _chosen(target)


def allow_cpu_kernels(allowed: bool) -> None:
    """For the whole process."""
    found = Target.of(jax.local_devices()[0])
    _chosen.set_global(found.portable() if found.is_cpu and not allowed else None)


def resolve_dtype(dtype: str) -> str:
    """`auto` is bfloat16 where the hardware has it."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if current().has_bfloat16 else "float32"


def checked_precision(precision: str) -> str:
    """The CPU emulates every precision. An accelerator that did would only be slower."""
    target = current()
    if not target.multiplies(precision):
        raise UserError(
            f"{target.kind} cannot multiply {precision}. Set --fdl.matmul_precision=default; "
            "a checkpoint opens under any precision."
        )
    return precision


def fused_form(operation: str, forms: dict[str, Any], *arguments: Any) -> Any:
    """The target's module among `forms`, unless its `obstacle(*arguments)` gives a reason."""
    target = current()
    form = forms.get(target.platform) if target.generation or target.instruction_set else None
    if form and (obstacle := form.obstacle(*arguments)):
        _fall_back(operation, obstacle)
        return None
    return form


def _fall_back(operation: str, reason: str) -> None:
    console.say_once(
        f"No fused kernel for {operation}, since {reason}. Using the slower reference."
    )
