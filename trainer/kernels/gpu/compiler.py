"""Settings for XLA's GPU compiler. Each is given to one program, not to the whole process."""

import os
from typing import Any

_OPTIONS = {
    # For large products cuBLAS is as fast, and takes no minutes of autotuning.
    "xla_gpu_enable_triton_gemm": False,
    # It counts a scan's arrays twice, and then recomputes what `remat` chose to keep.
    "xla_disable_hlo_passes": "rematerialization",
    # It would join two sums over devices in bfloat16 into one in float32.
    "xla_gpu_enable_reassociation_for_converted_ar": False,
}
# Moves collectives into neighbouring iterations of a loop, to overlap with arithmetic.
_WITH_COLLECTIVES = {"optimization_level": "O1"}


def step_options(devices: int) -> dict[str, Any]:
    """What the user has set in XLA_FLAGS stands."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _OPTIONS | (_WITH_COLLECTIVES if devices > 1 else {})
    return {name: value for name, value in options.items() if name not in flags}
