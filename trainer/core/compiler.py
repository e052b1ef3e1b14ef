"""Settings for XLA's CPU compiler. Each is given to one program, not to the whole process."""

import functools
from typing import Any

import jax

# In jax 0.10 this pass drops barriers too early, and `remat` then saves no memory.
_KEEP_BARRIERS = "cse_barrier_expander"


def options(fuse_sums: bool = False) -> dict[str, Any] | None:
    """With `fuse_sums`, a sum runs in one loop with what feeds it, such as a gather or the widening
    of int8. XLA would otherwise write all the terms out first, for its library's kernels."""
    if jax.default_backend() != "cpu":
        return None
    if not fuse_sums:
        return {"xla_disable_hlo_passes": _KEEP_BARRIERS}
    passes = f"{_KEEP_BARRIERS},tree_reduction_rewriter"
    return {"xla_disable_hlo_passes": passes, **_library_for_products_only()}


@functools.cache
def _library_for_products_only() -> dict[str, str]:
    """The setting is experimental, so a later JAX may not know it."""
    setting = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: None, compiler_options=setting).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return setting
