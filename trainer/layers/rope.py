"""Rotary position embeddings, in the half-split layout that Hugging Face weights use."""

import dataclasses
import math
from typing import Any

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
    rotary_dim: int | None = None
    """How many of a head's first channels are rotated. None is all."""
    amplitude: float = 1.0
    """Multiplies the rotated channels."""

    @property
    def threshold(self) -> int | None:
        """The length past which a sequence takes other frequencies, from its first token on."""
        return None

    @property
    def depends_on_length(self) -> bool:
        return self.threshold is not None

    def frequencies(self, head_dim: int) -> np.ndarray:
        base = self._base(head_dim)
        unscaled = self._unscaled_share(base)
        return (base * (unscaled + (1 - unscaled) / self.factor)).astype(np.float32)

    def rotation(self, positions: jax.Array, head_dim: int, lengths: Any = None) -> Rotation:
        """With a `threshold`, it needs the `lengths` of the sequences that these tokens are in."""
        frequencies = self._frequencies_for(head_dim, lengths)
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)

    def _frequencies_for(self, head_dim: int, lengths: Any) -> Any:
        return self.frequencies(head_dim)

    def _base(self, head_dim: int) -> np.ndarray:
        size = self.rotary_dim or head_dim
        return self.theta ** -(np.arange(0, size, 2) / size)

    def _unscaled_share(self, base: np.ndarray) -> np.ndarray:
        if not self.original_context:
            return np.zeros_like(base)
        turns = self.original_context * base / (2 * np.pi)
        band = self.high_freq_factor - self.low_freq_factor
        return np.clip((turns - self.low_freq_factor) / band, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(Rope):
    """YaRN. Channels that turn at most `low_freq_factor` times in `original_context` are slowed,
    those that turn at least `high_freq_factor` times are not, and a ramp joins the two."""

    high_freq_factor: float = 32.0
    truncate: bool = True
    """Whether the ramp starts and ends on whole channels."""

    def _unscaled_share(self, base: np.ndarray) -> np.ndarray:
        assert self.original_context
        most_turns = self.original_context / (2 * math.pi)
        start, end = (
            len(base) * math.log(most_turns / turns, self.theta)
            for turns in (self.high_freq_factor, self.low_freq_factor)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * len(base) - 1)
        return 1 - np.clip((np.arange(len(base)) - start) / (end - start or 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """LongRoPE. Each frequency is slowed by a factor of its own: a short one in sequences of up
    to `original_context` tokens, and a long one throughout any other."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    @property
    def threshold(self) -> int | None:
        return self.original_context

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Those of short sequences, and those of long ones."""
        return np.float32(self._base(head_dim) / [self.short_factors, self.long_factors])  # type: ignore[return-value]

    def _frequencies_for(self, head_dim: int, lengths: Any) -> Any:
        short, long = self.frequencies(head_dim)
        return jnp.where(lengths[..., None, None] > self.threshold, long, short)
