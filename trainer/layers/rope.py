"""Rotary position embeddings, in the half-split layout that Hugging Face weights use."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.rotary import Rotation


@dataclasses.dataclass(frozen=True)
class Rope:
    """The frequencies of rotary position embeddings."""

    theta: float = 10_000.0
    factor: float = 1.0
    """Slows every frequency or, with `original_context`, only the low ones, as Llama 3 does."""
    original_context: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def frequencies(self, head_dim: int) -> np.ndarray:
        base = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        unscaled = np.zeros_like(base)
        if self.original_context:
            turns = self.original_context * base / (2 * np.pi)
            band = self.high_freq_factor - self.low_freq_factor
            unscaled = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return (base * (unscaled + (1 - unscaled) / self.factor)).astype(np.float32)

    def rotation(self, positions: jax.Array, head_dim: int) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(head_dim)
        return jnp.cos(angles), jnp.sin(angles)
