"""Prints the most operations a second that a bare matrix product reaches here."""

import time

import jax
import jax.numpy as jnp

product = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
best = 0.0
for size in (1024, 2048 if jax.default_backend() == "cpu" else 8192):
    for dtype in ("float32", "bfloat16"):
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        for _ in range(6):
            start = time.perf_counter()
            product(x).block_until_ready()
            best = max(best, 2 * size**3 / (time.perf_counter() - start))
print(best)
