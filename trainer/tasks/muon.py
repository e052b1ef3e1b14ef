"""Muon: momentum, made nearly orthogonal by Newton-Schulz iterations.

Optax's own takes each matrix alone, which on a small model costs as much as the gradient and
doubles the time to compile. Here all matrices of one shape go together.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from ..core import axes
from ..kernels import tuning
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


def scale_by_muon(momentum: float, dtype: str = "float32") -> optax.GradientTransformation:
    """`dtype` is the model's."""
    orthogonalize = optax.stateless(lambda updates, _: _orthogonalize(updates, dtype))
    return optax.chain(optax.trace(momentum, nesterov=True), orthogonalize)


def _orthogonalize(updates: Named, dtype: str) -> Named:
    dtype = tuning.transfer_dtype(dtype)
    groups, result = collections.defaultdict(dict), dict(updates)  # type: ignore[var-annotated]
    for name, update in updates.items():
        if isinstance(update, jax.Array):
            wide = update.mT if update.shape[-2] > update.shape[-1] else update
            groups[wide.shape][name] = wide
    for shape, group in groups.items():
        stack = jnp.stack([x.astype(dtype) for x in group.values()]).reshape(-1, *shape[-2:])
        stack = _split_among_devices(functools.partial(newton_schulz, dtype=dtype), stack)
        # An orthogonal update has entries of about 1/sqrt(longer side); Adam's, about 0.2.
        # Matching them lets one learning rate serve both.
        stack = stack.reshape(-1, *shape)
        for name, wide in zip(group, stack, strict=True):
            wide = wide.astype(jnp.float32) * 0.2 * shape[-1] ** 0.5
            result[name] = wide if shape == updates[name].shape else wide.mT
    return result


def _split_among_devices(change: Callable[[jax.Array], jax.Array], stack: jax.Array) -> jax.Array:
    """An all-to-all gives each device a few whole matrices to change, in place of its columns of
    all of them, and another undoes that. No device ever holds the whole stack."""
    names, count = tuple(axes.open_axes()), math.prod(axes.open_axes().values())
    if count == 1:
        return change(stack)
    spare = [(0, -len(stack) % count), (0, 0), (0, -stack.shape[2] % count)]

    def on_own_matrices(columns: jax.Array) -> jax.Array:
        whole = jax.lax.all_to_all(columns, names, 0, 2, tiled=True)
        return jax.lax.all_to_all(change(whole), names, 2, 0, tiled=True)

    spec = PartitionSpec(None, None, names)
    changed = axes.per_device(on_own_matrices, spec, spec)(jnp.pad(stack, spare))
    return changed[: len(stack), :, : stack.shape[2]]


def newton_schulz(stack: jax.Array, dtype: str = "float32") -> jax.Array:
    """Moves the singular values of each matrix, which must not be tall, close to 1."""
    a, b, c = _COEFFICIENTS

    def step(_: int, x: jax.Array) -> jax.Array:
        gram = matmul("nik,njk->nij", x, x, dtype)
        factor = a * jnp.eye(x.shape[1]) + b * gram + c * matmul("nik,nkj->nij", gram, gram, dtype)
        return matmul("nik,nkj->nij", factor, x, dtype, dtype)

    norms = jnp.linalg.norm(stack.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, _STEPS, step, (stack / (norms + 1e-12)).astype(dtype))
