"""How many pages an engine's pool has."""

from jax.sharding import Mesh

from ..core import hardware
from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..distributed import processes
from ..kernels.target import Target
from .settings import EngineSettings

_FIRST_CPU_POOL_BYTES = 2**29
_FIXED_CPU_POOL_BYTES = 2**31
_SHARE_OF_FREE_MEMORY = 0.7


def pool_pages(
    settings: EngineSettings, context: int, page_bytes: int, mesh: Mesh, fixed: bool
) -> tuple[int, int]:
    """At first, and at most. On the CPU, clearing gigabytes takes seconds, so a pool either grows
    as it is used or, if `fixed`, is modest."""
    on_cpu = Target.of(mesh.devices.flat[0]).is_cpu
    in_a_context = cdiv(context, settings.page_size)
    most = _limit(settings.num_pages, settings.decode_slots * in_a_context, page_bytes, mesh)
    if on_cpu and not fixed:
        return min(most, cdiv(_FIRST_CPU_POOL_BYTES, page_bytes)), most
    if on_cpu and not settings.num_pages:
        most = min(most, max(_FIXED_CPU_POOL_BYTES // page_bytes, in_a_context))
    return most, most


def default_pages(enough: int, page_bytes: int, free: int) -> int:
    return min(enough, max(int(free * _SHARE_OF_FREE_MEMORY) // page_bytes, 1))


def _limit(asked: int | None, enough: int, page_bytes: int, mesh: Mesh) -> int:
    free = hardware.memory(mesh.local_devices[0], free=True) * mesh.shape["tensor"]
    if mesh.is_multi_process:
        free = min(processes.exchange("pool", free))
    fits = int(free * _SHARE_OF_FREE_MEMORY) // page_bytes
    asked = asked or default_pages(enough, page_bytes, free)
    if min(asked, enough) * page_bytes > free:
        raise UserError(f"num_pages={asked} needs {asked * page_bytes:,} bytes; {free:,} are free.")
    return min(asked, enough) if asked > fits else asked
