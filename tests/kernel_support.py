"""Seeded arrays, and a comparison of two functions with their gradients."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_same_with_gradients(ours, theirs, *arguments, tolerance=2e-5):
    def with_gradients(function):
        def run(*arguments):
            value, pull_back = jax.vjp(function, *arguments)
            return value, pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

        return jax.tree.leaves(jax.jit(run)(*arguments))

    for a, b in zip(with_gradients(ours), with_gradients(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())
