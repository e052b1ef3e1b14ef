"""Process-wide settings that make JAX fast, applied before it starts."""

import ctypes
import functools
import importlib.util
import os
import platform

from ml_collections import ConfigDict

from ..config.runtime import cache_folder
from ..core.errors import UserError
from ..core.files import digest

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def tune_allocator() -> None:
    """Makes glibc keep freed memory. XLA on the CPU asks for its scratch memory at
    every step, and otherwise pays a page fault for each 4 kB of it, every time."""
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    may_accelerate = has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"
    if may_accelerate or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Threads other than the first keep their own heaps only while this much is asked for.
    libc.mallopt(_M_TOP_PAD, 2**26)


def use_compile_cache(runtime: ConfigDict) -> None:
    """Keeps compiled programs between launches, unless the user has set up JAX's cache already."""
    import jax

    from ..core import console, hardware

    if not runtime.compile_cache or jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder = cache_folder(runtime, "compiled")
    except UserError as error:
        console.say(f"Running without the compile cache. {error}")
        return
    # Machines that share a home folder must not load code made for each other's processors.
    processor = digest(sorted(hardware.cpu_features()))[:8]
    jax.config.update("jax_compilation_cache_dir", str(folder / processor))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@functools.cache
def start_profiler(port: int) -> object:
    import jax

    return jax.profiler.start_server(port)
