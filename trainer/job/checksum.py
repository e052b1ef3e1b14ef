"""Tells whether weights that a job reads at each launch, and does not save, are still the same."""

from typing import Any

import jax
import jax.numpy as jnp

from ..core import files, trees
from ..core.errors import UserError
from ..core.protocols import Tree


def require_unchanged(record: dict[str, Any], key: str, weights: Tree, what: str) -> None:
    """The first call leaves a checksum in `record`, which is the same on any devices."""
    sums = jax.device_get({name: _sum_of_bits(x) for name, x in trees.flatten(weights).items()})
    found = files.digest({name: int(total) for name, total in sums.items()})
    if record.setdefault(key, found) != found:
        raise UserError(
            f"The weights of {what} have changed since then. Put them back, or start a new job "
            "from this one's weights with warm_start_dir."
        )


@jax.jit
def _sum_of_bits(array: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.float32(array), jnp.uint32).sum()
