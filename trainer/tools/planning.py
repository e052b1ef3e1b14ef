"""What a job would hold and do on each device of any mesh, with no such devices and no arrays."""

import functools
import math
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ..backends.base import bytes_on_a_device
from ..backends.spmd import SpmdBackend
from ..config.experiment import Experiment
from ..core import trees
from ..core.errors import UserError
from ..core.protocols import Batch, Tree
from ..inference import capacity, weights
from ..inference.batches import Batcher, Span
from ..inference.runner import pool_parts, runner_for
from ..inference.settings import EngineSettings, values_of
from ..job.memory import StepPlan
from ..job.session import Session, first_row
from ..kernels.page_store import Store
from ..layers.stack import map_stores
from ..models.decoder import Decoder
from ..models.encoder_decoder import EncoderDecoder
from ..tasks.steps import train_step
from .topology import MAX_SIMULATED_DEVICES


def device_count(experiment: Experiment, asked: int | None) -> int:
    """A -1 in the mesh takes this machine's devices, unless a number is asked for."""
    sizes = list((experiment.mesh or {"data": -1}).values())
    fixed = max(1, abs(math.prod(sizes)))
    return asked or fixed * (max(1, jax.device_count() // fixed) if -1 in sizes else 1)


def simulate_devices(experiment: Experiment, asked: int | None) -> None:
    """Must come before JAX starts. Without a number, JAX's own setting says what -1 means."""
    sizes = list((experiment.mesh or {}).values())
    count = asked or max(abs(math.prod(sizes)), jax.config.values["jax_num_cpu_devices"])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(1, min(count, MAX_SIMULATED_DEVICES)))


class JobPlan:
    """An experiment laid out on a mesh that need not exist. pmap is planned as a data axis."""

    def __init__(self, experiment: Experiment, runtime: ConfigDict, mesh: Any) -> None:
        self.session = session = Session(experiment, runtime, ("train",), SpmdBackend(mesh))
        self.backend, self.model = session.backend, session.task.model
        self.data = next(iter(session.datasets["train"]), None)
        self.row: Batch = self.data.blank_row() if self.data else {}
        if self.data and not self.row:
            self.data.prepare(runtime)
            self.row = first_row(self.data)
        self._settings = EngineSettings(**values_of(EngineSettings, experiment))

    def step_within(self, memory: int) -> StepPlan:
        """What training would choose on devices with this many bytes."""
        self.backend.memory, self.session.task.model = memory, self.model
        weights = {"weights": bytes_on_a_device(self.session.layout)}
        if self.data is None:
            return StepPlan(self.model, 1, 0, memory=weights)
        plan = self.session.plan(self.data, lambda: self.row)
        if not plan.memory:  # The model gives no estimate, but its state is known.
            named = trees.flatten(self.session.layout)
            trained = bytes_on_a_device([named[n] for n in self.session.task.trainable(named)])
            rest = bytes_on_a_device(self.session.state_layout) - weights["weights"]
            gradients = trained * min(plan.microbatches, 2)
            plan.memory.update(weights, optimizer=rest, gradients=gradients)
        return plan

    def cache_bytes(self) -> tuple[int, int, int] | None:
        """The decode slots, their context, and the KV cache on a device if all are full."""
        if not self._can_decode():
            return None
        settings, cache = self._settings, self._cache_layout
        parts = pool_parts(self.model.cache_spec(), self.backend.sizes["tensor"])
        size = cache.bytes(settings.num_pages or cache.enough)
        return settings.decode_slots, self._context, size // parts

    def traced_training(self, plan: StepPlan) -> Any:
        assert self.data
        rows = plan.rows * plan.microbatches * self.backend.row_shards
        state = self.session.state_layout.replace(
            companions=self.session.companions.layouts_in_step()
        )
        batch = jax.tree.map(
            lambda x: _abstract(x, self.backend.by_rows).update(shape=(rows, *x.shape[1:])),
            self.row | {"row_ids": np.zeros(1, np.int32)},
        )
        self.session.task.model = plan.model
        step = functools.partial(train_step, self.session.task, self.backend, plan.microbatches)
        update: Any = self.backend.compile_update(step, state)
        return update.trace(state, batch)

    def traced_decoding(self, memory: int) -> Any:
        """The layers' decoding step for one replica, with every slot full and with the page pool
        that the engine would allocate."""
        if not self._can_decode():
            return None
        model, settings, mesh = self.model, self._settings, self.backend.first_replica()
        backend = SpmdBackend(mesh)
        layout = jax.tree.map(
            lambda x: _abstract(x, jax.NamedSharding(mesh, x.sharding.spec)), self.session.layout
        )
        form = weights.weight_form(model, layout, settings)
        params = weights.converted(model, layout, functools.partial(_converted, model, form))
        runner = runner_for(model.for_decoding(self._context, form == "merged"), mesh)
        free, cache = (memory - bytes_on_a_device(params)) * runner.pool_parts, self._cache_layout
        pages = cache.pool_sizes(settings.num_pages or cache.default_pages(free))

        def pool(spec: Store) -> Store:
            shape = spec.data.shape[0], pages[cache.window_of(spec)], settings.page_size, spec.size
            scales = np.ones((shape[0], 1, 1, shape[3]), np.float32)
            store = jax.eval_shape(lambda: Store.empty(shape, self._cache_dtype, scales))  # type: ignore[arg-type]
            return jax.tree.map(lambda x: _abstract(x, runner.pool_sharding), store)

        batcher = Batcher(
            self._context,
            settings.page_size,
            settings.decode_slots,
            windows=cache.windows,
            with_sources=isinstance(model, EncoderDecoder),
        )
        inputs = batcher.arrays([Span((0,), 0, (0,))], settings.decode_slots, 1)
        inputs = jax.tree.map(lambda x: _abstract(x, backend.replicated), inputs)
        return runner.forward.trace(params, map_stores(pool, runner.cache_spec), *inputs, None)

    @property
    def _context(self) -> int:
        return self._settings.decode_context or self.model.config.architecture.context

    @property
    def _cache_dtype(self) -> str:
        return weights.or_the_models(self._settings.kv_cache_dtype, self.model)

    @property
    def _cache_layout(self) -> capacity.CacheLayout:
        spec, has_source = self.model.cache_spec(), isinstance(self.model, EncoderDecoder)
        return capacity.CacheLayout(
            spec, self._cache_dtype, self._settings, self._context, has_source
        )

    def _can_decode(self) -> bool:
        try:
            return isinstance(self.model, Decoder) and bool(self.model.cache_spec())
        except UserError:  # A layer that cannot decode may still be trained.
            return False


def _abstract(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)


def _converted(model: Decoder, form: str, params: Tree, block: Any) -> Tree:
    """Abstract weights for decoding. The parts of a quantized matrix are sharded as it was."""
    shapes = jax.eval_shape(lambda own: model.convert(own, form, block), params)
    before = trees.flatten(params)

    def sharded(name: str, array: Any) -> Any:
        source = before.get(name) or before.get(name.rpartition(".")[0]) or before[f"{name}.values"]
        spec = jax.P(*tuple(source.sharding.spec)[: array.ndim])
        return _abstract(array, source.sharding.update(spec=spec))

    return trees.fill(shapes, {name: sharded(name, x) for name, x in trees.flatten(shapes).items()})
