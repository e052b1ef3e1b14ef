"""Settings for XLA's CPU compiler. Each is given to one program, not to the whole process."""

import functools
from typing import Any

import jax


def fused_sums() -> dict[str, Any]:
    """Runs a sum in one loop with what feeds it, such as a gather or the widening of int8. XLA
    would otherwise write all the terms out first, for its library's kernels."""
    return {"xla_disable_hlo_passes": "tree_reduction_rewriter", **_library_for_products_only()}


@functools.cache
def _library_for_products_only() -> dict[str, str]:
    """The setting is experimental, so a later JAX may not know it."""
    setting = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: None, compiler_options=setting).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return setting
