"""Muon: momentum, made nearly orthogonal by Newton-Schulz iterations.

Optax's own takes each matrix alone, which on a small model costs as much as the gradient and
doubles the time to compile. Here all matrices of one shape go together.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..kernels.matmul import matmul

Named = dict[str, Any]

_STEPS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's.


def labels(params: Named) -> dict[str, str]:
    """Muon suits hidden matrices and experts' stacks; embeddings, norms and biases get Adam."""
    endings = {2: "kernel", 3: "_kernel"}
    return {
        name: "muon" if array.ndim in endings and name.endswith(endings[array.ndim]) else "adam"
        for name, array in params.items()
    }


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(_orthogonalize))


def _orthogonalize(updates: Named, params: Named | None) -> Named:
    groups, result = collections.defaultdict(dict), dict(updates)  # type: ignore[var-annotated]
    for name, update in updates.items():
        if isinstance(update, jax.Array):
            wide = update.mT if update.shape[-2] > update.shape[-1] else update
            groups[wide.shape][name] = wide
    for shape, group in groups.items():
        stack = newton_schulz(jnp.stack(list(group.values())).reshape(-1, *shape[-2:]))
        # An orthogonal update has entries of about 1/sqrt(longer side); Adam's, about 0.2.
        # Matching them lets one learning rate serve both.
        stack = stack.reshape(-1, *shape) * 0.2 * shape[-1] ** 0.5
        for name, wide in zip(group, stack, strict=True):
            result[name] = wide if shape == updates[name].shape else wide.mT
    return result


def newton_schulz(stack: jax.Array) -> jax.Array:
    """Moves the singular values of each matrix, which must not be tall, close to 1."""
    a, b, c = _COEFFICIENTS

    def step(_: int, x: jax.Array) -> jax.Array:
        gram = matmul("nik,njk->nij", x, x, "float32")
        factor = (
            a * jnp.eye(x.shape[1]) + b * gram + c * matmul("nik,nkj->nij", gram, gram, "float32")
        )
        return matmul("nik,nkj->nij", factor, x, "float32")

    norms = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, _STEPS, step, stack / (norms + 1e-12))
