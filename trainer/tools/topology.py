"""Meshes for ahead-of-time compilation, of devices that this machine need not have."""

import ctypes
import dataclasses
import importlib.util
import math
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from ..backends.mesh import arranged
from ..core import console, hardware
from ..core.axes import AXES
from ..core.errors import UserError
from ..kernels.target import ANY_ACCELERATOR, Target

MAX_SIMULATED_DEVICES = 1024
GPUS_IN_A_NODE = 8
_TPU_NAMES = {"TPU v4": "v4", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e"}


@dataclasses.dataclass(frozen=True)
class Topology:
    """A mesh to plan on, the target to trace for, and what can be done with the result."""

    mesh: Any
    target: Target
    compiler: str | None = None
    """`cpu`, `gpu` or `tpu`. Without one, a step can only be lowered."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def abstract(shape: list[int], accelerator: hardware.Accelerator) -> Topology:
    """An abstract mesh, which is enough to shard a job and to lower its steps."""
    chip = AbstractDevice(accelerator.kind, accelerator.cores, accelerator.platform)
    mesh = AbstractMesh(tuple(shape), AXES, (AxisType.Auto,) * len(AXES), abstract_device=chip)
    return Topology(mesh, Target.named(accelerator))


def to_compile_for(shape: list[int], accelerator: hardware.Accelerator | None) -> Topology:
    """With the accelerator's own compiler, if that is installed."""
    if accelerator and accelerator.platform == "tpu":
        if importlib.util.find_spec("libtpu"):
            return _tpus(shape, accelerator)
        console.say("The tpu extra is not installed, so the steps are lowered but not compiled.")
        return abstract(shape, accelerator)
    if accelerator and importlib.util.find_spec("jax_cuda13_plugin"):
        return _gpus(shape, accelerator)
    reason = "The cuda extra is not installed" if accelerator else "No --accelerator is named"
    console.say(f"{reason}, so this is the CPU's compiler, whose figures are only a guide.")
    count, devices = math.prod(shape), jax.devices("cpu")
    if count > len(devices):
        raise UserError(
            f"Compiling needs {count} simulated devices, and this process has {len(devices)}. "
            f"The command line simulates up to {MAX_SIMULATED_DEVICES}."
        )
    return Topology(Mesh(np.reshape(devices[:count], shape), AXES), ANY_ACCELERATOR, "cpu")


def _gpus(shape: list[int], accelerator: hardware.Accelerator) -> Topology:
    count, target = math.prod(shape), Target.named(accelerator)
    in_a_node = math.gcd(count, GPUS_IN_A_NODE)
    devices = topologies.get_topology_desc(
        platform="cuda",
        target_config=_description(accelerator),
        topology=f"{count // in_a_node}x1x{in_a_node}",
    ).devices
    if problem := _cudnn_problem():
        console.say(f"{problem} Attention is compiled as the reference, which takes more memory.")
        target = dataclasses.replace(target, has_cudnn=False)
    options = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
    return Topology(Mesh(np.reshape(devices, shape), AXES), target, "gpu", options)


def _cudnn_problem() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "cuDNN's kernels compile only where NVIDIA's driver, libcuda.so.1, is installed."
    version = _cudnn_version()
    if version >= (9, 27) and not os.path.exists("/dev/nvidiactl"):
        return "This cuDNN compiles only beside a GPU; 'nvidia-cudnn-cu13<9.27' does so without."
    return None


def _cudnn_version() -> tuple[int, ...]:
    from jax._src.lib import cuda_versions

    return divmod(cuda_versions.cudnn_get_version() // 100, 100) if cuda_versions else (9, 0)


def _description(gpu: hardware.Accelerator) -> str:
    """In the text form of XLA's GpuTargetConfigProto."""
    is_hopper, (major, minor) = gpu.generation >= 9, _cudnn_version()
    shared = (228 if is_hopper else 164) * 1024
    features = "feature_extension: ACCELERATED_FEATURES" * is_hopper
    device = {
        "name": f'"{gpu.kind}"',
        "cuda_compute_capability": f"{{major: {int(gpu.generation)} {features}}}",
        "core_count": gpu.cores,
        "fpus_per_core": 128 if is_hopper else 64,
        "clock_rate_ghz": 1.98 if is_hopper else 1.41,
        "device_memory_size": gpu.memory,
        "memory_bandwidth": int(gpu.bandwidth),
        "l2_cache_size": (50 if is_hopper else 40) * 2**20,
        "shared_memory_per_core": shared,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared - 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "device_interconnect_info": f"{{active_links: {int(gpu.link / 25e9)}}}",
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "dnn_version": f'"{major}.{minor}.0"',
    }
    for axis, blocks, threads in zip("xyz", (31, 16, 16), (1024, 1024, 64), strict=True):
        device |= {f"block_dim_limit_{axis}": 2**blocks - 1, f"thread_dim_limit_{axis}": threads}
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "{gpu.kind}" '
        f"runtime_version {{major: 13}} dnn_version_info {{major: {major} minor: {minor}}}"
    )


def slice_shape(count: int, dimensions: int) -> list[int]:
    """The most even slice with so many chips."""
    sides = [1] * dimensions
    while count > 1:
        factor = next(n for n in range(2, count + 1) if count % n == 0)
        sides[sides.index(min(sides))] *= factor
        count //= factor
    return sorted(sides, key=lambda side: (side == 1, side))


def _tpus(shape: list[int], accelerator: hardware.Accelerator) -> Topology:
    # Chips with two cores are wired in three dimensions, and the others in two.
    sides = slice_shape(math.prod(shape), 1 + accelerator.cores)
    name = f"{_TPU_NAMES[accelerator.kind]}:{'x'.join(map(str, sides))}"
    host = [min(side, 2) for side in sides[:2]] + [1]
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    try:
        found = topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=host)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"libtpu has no slice {name}: {error!s:.200}") from None
    return Topology(Mesh(arranged(shape, found.devices), AXES), Target.named(accelerator), "tpu")
