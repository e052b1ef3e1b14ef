"""The engine's compiled programs. They depend on shapes alone, so new weights reuse them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core.axes import logical_axes
from ..core.protocols import Tree
from ..kernels import target
from ..kernels.page_store import Store
from ..layers import stack
from ..models.decoder import Decoder
from ..models.encoder_decoder import EncoderDecoder
from .sampling import Sampled, Slot, sample, score

Pool = Tree
"""The `Store`s of one block."""


@lru_cache(maxsize=16)
class ModelRunner:
    """Compiles a model's methods for one mesh."""

    def __init__(self, model: Decoder, mesh: Mesh, hardware: target.Target) -> None:
        self._model, self._mesh, self._target = model, mesh, hardware
        self._waits = mesh.size > 1 and self._target.is_cpu
        self.cache_spec = model.cache_spec()
        self.pool_parts = pool_parts(self.cache_spec, mesh.shape["tensor"])
        whole = NamedSharding(mesh, PartitionSpec())
        pools = NamedSharding(mesh, PartitionSpec("tensor")) if self.pool_parts > 1 else whole
        self.pool_sharding = pools
        self.forward = self._compile(model.extend, (whole, pools), 1)
        if isinstance(model, EncoderDecoder):
            self.cache_sources = self._compile(model.cache_sources, pools, 1)
        self.embed_images = self._compile(self._embed_images, whole)
        self.score = self._by_need(self._score, whole)
        self.sample = self._by_need(self._sample, whole, 0)
        self.insert = self._compile(self._insert, whole, 0)
        self.copy_pages = self._compile(self._copy_pages, pools, 0)
        self.grow = jax.jit(self._grow, out_shardings=pools, static_argnums=1)
        self.new_store = self._compile(Store.empty, pools, static=(0, 1))
        self.new_slots = jax.jit(self._new_slots, out_shardings=whole, static_argnums=1)
        self.convert = self._paced(converter_for(model, hardware))

    def _compile(
        self,
        function: Callable[..., Any],
        outputs: Any,
        donate: int | None = None,
        static: Any = None,
    ) -> Any:
        def traced(*inputs: Any) -> Any:
            with target.use(self._target), logical_axes(self._mesh, split_rows=False):
                return function(*inputs)

        traced.__name__ = getattr(function, "func", function).__name__  # For profiles.
        return self._paced(
            jax.jit(traced, out_shardings=outputs, donate_argnums=donate, static_argnums=static)
        )

    def _by_need(self, function: Callable[..., Any], *settings: Any) -> dict[bool, Any]:
        """A program without the costly stages and one with them, where a device cannot branch.
        Elsewhere, one program that looks at its inputs serves as both."""
        if not self._target.branches_on_the_host:
            return dict.fromkeys((False, True), self._compile(partial(function, None), *settings))
        return {key: self._compile(partial(function, key), *settings) for key in (False, True)}

    def _paced(self, program: Callable[..., Any]) -> Any:
        """Simulated devices share a few threads. With many programs queued, those that wait for
        their turn can take the thread that an earlier one's collective needs, for ever."""
        return (lambda *inputs: jax.block_until_ready(program(*inputs))) if self._waits else program

    def _embed_images(self, params: Tree, images: jax.Array) -> Any:
        return self._model.apply({"params": params}, images, method="embed_images")

    def _score(
        self, known: bool | None, params: Tree, x: Any, lengths: Any, targets: Any, with_top: Any
    ) -> Sampled:
        logits = self._model.decoding_logits(params, x, lengths)
        return score(logits, targets, with_top if known is None else known)

    def _sample(
        self, elaborate: bool | None, slots: Slot, params: Tree, x: Any, rows: Any, masks: Any
    ) -> tuple[Slot, Sampled]:
        """`rows` has each row's last token, slot and position."""
        tokens, slot_of_row, positions = rows.T
        logits = self._model.decoding_logits(params, x, slot_of_row < len(slots.key))[:, 0]
        history = slots.history.at[slot_of_row, positions].set(tokens, mode="drop")
        slots = slots._replace(history=history)
        return slots, sample(logits, slots, slot_of_row, positions, masks, elaborate)

    def _insert(self, slots: Slot, index: jax.Array, slot: Slot) -> Slot:
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), slots, slot)

    def _copy_pages(self, pool: Pool, sources: jax.Array, targets: jax.Array) -> Any:
        copy = jax.vmap(lambda pages: pages.at[targets].set(pages[sources], mode="drop"))
        return stack.map_stores(lambda store: store.map_pages(copy), pool)

    def _grow(self, pool: Pool, size: int) -> Any:
        def pad(pages: jax.Array) -> jax.Array:
            return jnp.pad(pages, ((0, 0), (0, size - pages.shape[1]), (0, 0), (0, 0)))

        return stack.map_stores(lambda store: store.map_pages(pad), pool)

    def _new_slots(self, slot: Slot, count: int) -> Slot:
        return jax.tree.map(lambda row: jnp.broadcast_to(row, (count, *row.shape)), slot)


def pool_parts(cache_spec: Tree, tensor: int) -> int:
    """Pools are split by heads along the `tensor` axis, unless one has too few."""
    heads = (store.data.shape[0] for store in stack.stores_of(cache_spec))
    return tensor if all(count % tensor == 0 for count in heads) else 1


def runner_for(model: Decoder, mesh: Mesh) -> Any:
    return ModelRunner(model, mesh, target.current())


@lru_cache(maxsize=8)
def converter_for(model: Decoder, hardware: target.Target) -> Any:
    """Kept, so that a server compiles nothing when it takes a new checkpoint."""
    return jax.jit(model.convert, static_argnums=(1, 2, 3))
