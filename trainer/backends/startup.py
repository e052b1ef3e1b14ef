"""Process-wide settings that make JAX fast, applied before it starts."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import pathlib
import platform
import tempfile

from ml_collections import ConfigDict

from ..config.runtime import cache_folder
from ..core.errors import UserError
from ..core.files import digest

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def tune_allocator(keeps_freed: bool = True) -> None:
    """Makes glibc keep freed memory. XLA on the CPU asks for its scratch memory at every step, and
    otherwise pays a page fault for each 4 kB of it, every time. Only the first thread's heap keeps
    large blocks, so programs run on that thread."""
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    may_accelerate = has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"
    if may_accelerate or platform.libc_ver()[0] != "glibc":
        return
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not keeps_freed:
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
    from ..distributed import processes
    from ..kernels.cpu import library

    library.use_cache(None)
    with contextlib.suppress(UserError):  # JAX's cache gives the reason.
        library.use_cache(cache_folder(runtime, "kernels") if runtime.compile_cache else None)
    if not runtime.compile_cache or jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        # Machines that share a home folder must not load code made for each other's processors.
        folder = cache_folder(runtime, "compiled") / digest(sorted(hardware.cpu_features()))[:8]
        problem = ""
    except UserError as error:
        folder, problem = None, str(error)
    problem = max(processes.exchange("main", problem))
    if folder and not problem and jax.process_count() > 1 and not _is_shared(folder):
        problem = "Not all processes see its folder. Set a --runtime.cache_dir that they share."
    if problem:
        console.say(f"Running without the compile cache. {problem}")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def _is_shared(folder: pathlib.Path) -> bool:
    """Only the first process writes the cache. If it alone found a program there, the others
    would wait in vain for its share of the autotuning."""
    from ..distributed import processes

    with contextlib.ExitStack() as stack:

        def leave_a_mark() -> str:
            folder.mkdir(exist_ok=True)
            return os.path.basename(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))

        return all(
            processes.exchange("main", (folder / processes.on_leader(leave_a_mark)).exists())
        )


def take_usable_memory() -> None:
    """JAX would take only three quarters of a GPU's memory. The user's own setting stands."""
    from ..core import hardware

    if not os.environ.keys() & {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(hardware.USABLE_MEMORY)


@functools.cache
def start_profiler(port: int) -> object:
    import jax

    return jax.profiler.start_server(port)
