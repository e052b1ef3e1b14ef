"""What every layer of a block may need beside its input."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from ..kernels.paged_attention import Placement
from .dropout import fold
from .rope import Rope, Rotation
from .sharing import Sharing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How layers are initialized, adapted and run. These are the same for the whole model, so no
    layer has to pass them on."""

    dtype: str = "float32"
    precision: str = "default"
    """Of the products in `Linear` layers: that of `dtype`, or int8 or fp8."""
    dropout: float = 0.0
    init_std: float = 0.02
    output_std: float = 0.02
    """Of the weights that add to the residual stream."""
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_targets: tuple[str, ...] | None = None
    """Names of `Linear` layers; None is all of them."""
    prefix_length: int = 0
    remat: str = "none"
    describing: bool = False
    """In an abstract run, in which layers declare their caches and their matrices."""


class Encoded(NamedTuple):
    """An encoder's output, [batch, time, width], and the segment ids of its tokens."""

    states: Any
    segment_ids: Any


class Context(struct.PyTreeNode):
    """Where the tokens of a batch stand. Arrays are [batch, time], or [1, time] if rows agree."""

    positions: Any = None
    segment_ids: Any = None
    """For packed rows: tokens attend only within their own segment."""
    real: Any = None
    """False for padding."""
    row_keys: Any = None
    """[batch] random keys, for dropout. Only training has them."""
    placement: Placement | None = None
    """Which pages each row reads and writes. Only decoding has it."""
    rotations: dict[str, Rotation] = struct.field(default_factory=dict)
    options: Options = struct.field(pytree_node=False, default=Options())
    sharing: Sharing | None = None
    """For rows in which answers share their prompt."""
    bias: Any = None
    """[batch or 1, heads, distances], alike in each row: a position bias that all layers share."""
    source: Encoded | None = None
    """What cross-attention reads, outside decoding."""
    skips_padding: bool = struct.field(pytree_node=False, default=False)
    """Whether layers may give anything after a row's last real token."""

    def real_lengths(self) -> jax.Array | None:
        """For each row, after how many tokens no result is needed, if that is known."""
        if self.sharing or self.skips_padding:
            return (self.real * jnp.arange(1, self.real.shape[1] + 1)).max(1)
        return self.placement.lengths if self.placement else None

    def without_padding(self) -> Self:
        """Spares the work on padding. As one long segment, that would cost the most attention."""
        if self.segment_ids is None:
            return self
        real, alone = self.segment_ids != 0, 2**30 + jnp.arange(self.segment_ids.shape[1])
        segment_ids = jnp.where(real, self.segment_ids, alone)
        return self.replace(segment_ids=segment_ids, real=real, skips_padding=True)

    def rotation(self, rope: Rope, head_dim: int) -> Rotation:
        """The cosines and sines for these positions."""
        if shared := self.rotations.get(repr((rope, head_dim))):
            return shared
        lengths = self.sequence_lengths() if rope.depends_on_length else None
        return rope.rotation(self.positions, head_dim, lengths)

    def sequence_lengths(self) -> jax.Array:
        """For each token, that of its own sequence, without padding and packed neighbours."""
        if self.placement:
            return self.placement.sequence_lengths()[:, None]
        ends, ids = self.positions + 1, self.segment_ids
        if ids is None:
            return (ends if self.real is None else ends * self.real).max(1, keepdims=True)
        runs = jnp.cumsum(jnp.diff(ids, prepend=ids[:, :1]) != 0, axis=1)
        longest = jax.vmap(lambda own, run: jax.ops.segment_max(own, run, len(run))[run])
        return longest(jnp.broadcast_to(ends, runs.shape), runs)

    def with_rotation(self, rope: Rope, head_dim: int) -> Self:
        """Computes them once for all layers."""
        shared = {repr((rope, head_dim)): self.rotation(rope, head_dim)}
        return self.replace(rotations=self.rotations | shared)

    def for_layer(self, index: int | jax.Array) -> Self:
        """With random keys of that layer's own."""
        return self.replace(row_keys=fold(self.row_keys, index))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _active.set(self):
            yield


_active: contextvars.ContextVar[Context] = contextvars.ContextVar("context")


def current_context() -> Context:
    """That of the block that is running, for layers that are called with their input alone."""
    return _active.get(None) or Context()
