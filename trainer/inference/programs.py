"""The engine's compiled programs. They depend on shapes alone, so new weights reuse them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core import compiler, hardware, trees
from ..core.axes import logical_axes
from ..core.contracts import Tree
from ..layers.page_store import Store
from ..layers.paged_attention import PagedCache, Placement
from ..layers.quantized import Int8Matrix
from ..models import lora
from ..models.block import apply_block
from ..models.decoder import Decoder
from .sampling import Sampled, Slot, sample, score

Pool = tuple[Store, Store]
"""One layer's keys and values."""


@functools.lru_cache(maxsize=16)
class Programs:
    """On the CPU, one compiled block is called for each layer: a deep model then compiles as fast
    as a shallow one, and the calls cost nothing beside the work. An accelerator would wait for
    those calls, so there `fuse_layers` joins them in one program."""

    def __init__(self, model: Decoder, mesh: Mesh, fuse_layers: bool) -> None:
        self._model, self._mesh = model, mesh
        self._waits = mesh.size > 1 and not fuse_layers
        whole = NamedSharding(mesh, PartitionSpec())
        by_heads = PartitionSpec("tensor") if mesh.shape["tensor"] > 1 else PartitionSpec()
        pools = NamedSharding(mesh, by_heads)
        self._embed = self._compile(self._embed_tokens, whole)
        # JAX takes settings only for a whole program, which a fused layer is not.
        options = compiler.fused_sums()
        own_options = None if fuse_layers else options
        self._layer = self._compile(self._run_layer, (whole, pools), "pool", own_options)
        self.forward: Any = self._forward
        if fuse_layers:
            self.forward = self._compile(self._forward, (whole, pools), "pools", options)
        self.embed_images = self._compile(self._embed_images, whole)
        self.logits = self._compile(self._last_logits, whole, options=options)
        self.score = self._compile(self._score, whole)
        self.sample = self._compile(self._sample, whole, "slots")
        self.insert = self._compile(self._insert, whole, "slots")
        self.copy_pages = self._compile(self._copy_pages, pools, "pool")
        self.grow = jax.jit(self._grow, out_shardings=pools, static_argnums=1)
        self.new_pool = jax.jit(self._new_pool, out_shardings=pools, static_argnums=(0, 1))
        self.new_slots = jax.jit(self._new_slots, out_shardings=whole, static_argnums=1)
        self.convert = self._paced(jax.jit(self._convert, static_argnums=1))

    def _compile(
        self,
        function: Callable[..., Any],
        outputs: Any,
        donate: str | None = None,
        options: Any = None,
    ) -> Any:
        traced = logical_axes(self._mesh, split_rows=False)(function)
        return self._paced(
            jax.jit(traced, out_shardings=outputs, donate_argnames=donate, compiler_options=options)
        )

    def _paced(self, program: Callable[..., Any]) -> Any:
        """Simulated devices share a few threads. With many programs queued, those that wait for
        their turn can take the thread that an earlier one's collective needs, for ever."""
        return (lambda *inputs: jax.block_until_ready(program(*inputs))) if self._waits else program

    def _forward(
        self, params: Tree, pools: list[Pool], tokens: Any, placement: Placement, soft: Any
    ) -> tuple[jax.Array, list[Pool]]:
        x, layout, placement = self._embed(outer_params(params), tokens, placement, soft)
        updated = []
        for index, pool in enumerate(pools):
            x, pool = self._layer(params[f"layer_{index}"], pool, x, layout, placement)
            updated.append(pool)
        return x, updated

    def _embed_tokens(
        self, params: Tree, tokens: jax.Array, placement: Placement, soft: Any
    ) -> Any:
        last = self._model.config.architecture.context - 1
        positions = jnp.minimum(placement.starts[:, None] + jnp.arange(tokens.shape[1]), last)
        inputs = tokens, positions, soft
        return *self._model.apply({"params": params}, *inputs, method="embed_tokens"), placement

    def _embed_images(self, params: Tree, images: jax.Array) -> Any:
        return self._model.apply({"params": params}, images, method="embed_images")

    def _run_layer(
        self, params: Tree, pool: Pool, x: jax.Array, layout: Any, placement: Placement
    ) -> Any:
        x, cache, _ = apply_block(
            self._model.config, params, x, layout, None, PagedCache(*pool, placement)
        )
        return x, (cache.keys, cache.values)

    def _logits(self, params: Tree, x: jax.Array) -> Any:
        return self._model.apply(
            {"params": params}, x, method=lambda m, x: m.logits(m.normalize(x))
        )

    def _last_logits(self, params: Tree, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Padded to the rows that sampling takes: it compiles slowly, so it has fewer sizes."""
        return jnp.pad(self._logits(params, x[:, 0]), ((0, len(positions) - len(x)), (0, 0)))

    def _score(self, params: Tree, x: jax.Array, targets: jax.Array, with_top: Any) -> Sampled:
        return score(self._logits(params, x), targets, with_top)

    def _sample(
        self,
        slots: Slot,
        logits: jax.Array,
        tokens: jax.Array,
        slot_of_row: jax.Array,
        positions: jax.Array,
        masks: jax.Array | None,
    ) -> tuple[Slot, Sampled]:
        history = slots.history.at[slot_of_row, positions].set(tokens, mode="drop")
        slots = slots._replace(history=history)
        return slots, sample(logits, slots, slot_of_row, positions, masks)

    def _insert(self, slots: Slot, index: jax.Array, slot: Slot) -> Slot:
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), slots, slot)

    def _copy_pages(self, pool: Pool, sources: jax.Array, targets: jax.Array) -> Any:
        copy = jax.vmap(lambda pages: pages.at[targets].set(pages[sources], mode="drop"))
        return tuple(store.map_pages(copy) for store in pool)

    def _grow(self, pool: Pool, size: int) -> Any:
        def pad(pages: jax.Array) -> jax.Array:
            return jnp.pad(pages, ((0, 0), (0, size - pages.shape[1]), (0, 0), (0, 0)))

        return tuple(store.map_pages(pad) for store in pool)

    def _new_pool(self, shape: tuple[int, ...], dtype: str, scales: Any) -> Any:
        return tuple(Store.empty(shape, dtype, part) for part in scales)

    def _new_slots(self, slot: Slot, count: int) -> Slot:
        return jax.tree.map(lambda row: jnp.broadcast_to(row, (count, *row.shape)), slot)

    def _convert(self, params: Tree, dtype: str) -> Tree:
        """Narrows the matrices or, in float32, merges adapters: once, instead of at every step."""
        weights = trees.flatten(params)
        if dtype == "float32":
            return trees.nest(lora.merged(weights, self._model.config.lora_scale))
        for name, array in weights.items():
            if name.endswith(("kernel", "embedding")):
                weights[name] = Int8Matrix.of(array) if dtype == "int8" else array.astype(dtype)
        return trees.nest(weights)


def programs_for(model: Decoder, mesh: Mesh) -> Any:
    return Programs(model, mesh, not hardware.on_cpu())


def outer_params(params: Tree) -> Tree:
    """All but the blocks."""
    return {name: part for name, part in params.items() if not name.startswith("layer_")}
