"""What a job would hold and do on each device of any mesh, with no such devices and no arrays."""

import collections
import functools
import math
import re
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from ml_collections import ConfigDict

from ..backends.base import bytes_on_a_device
from ..backends.mesh import mesh_shape
from ..backends.spmd import SpmdBackend
from ..config.experiment import Experiment
from ..core import trees
from ..core.arithmetic import cdiv
from ..core.axes import AXES
from ..core.errors import UserError
from ..core.protocols import Batch
from ..inference.engine import token_bytes
from ..inference.settings import EngineSettings, values_of
from ..job.restore import state_layout
from ..job.session import Session, first_row
from ..models import costs
from ..models.decoder import Decoder
from ..tasks.steps import train_step

_MOST_SIMULATED_DEVICES = 1024
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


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
    jax.config.update("jax_num_cpu_devices", max(1, min(count, _MOST_SIMULATED_DEVICES)))


class MemoryPlan:
    """An experiment laid out on a mesh that need not exist."""

    def __init__(
        self, experiment: Experiment, runtime: ConfigDict, count: int, compiles: bool
    ) -> None:
        """pmap holds what a mesh with only a data axis does."""
        sizes = experiment.mesh or {"data": -1}
        shape = mesh_shape(sizes, count, "planned", "change --num_devices")
        mesh: Any = AbstractMesh(tuple(shape), AXES, (AxisType.Auto,) * len(AXES))
        if compiles and count > jax.device_count():
            raise UserError(
                f"Compiling needs {count} simulated devices, and this process has "
                f"{jax.device_count()}. The command line simulates up to {_MOST_SIMULATED_DEVICES}."
            )
        if compiles:
            mesh = Mesh(np.array(jax.devices()[:count]).reshape(shape), AXES)
        self.session = session = Session(experiment, runtime, ("train",), SpmdBackend(mesh))
        self.backend, self.model = session.backend, session.task.model
        self.data = next(iter(session.datasets["train"]), None)
        self.row: Batch = self.data.blank_row() if self.data else {}
        if self.data and not self.row:
            self.data.prepare(runtime)
            self.row = first_row(self.data)
        self.microbatches = experiment.microbatches or 1
        self.state = state_layout(session) if self.data else None

    @property
    def rows_on_a_device(self) -> int:
        """In one microbatch."""
        assert self.data
        return cdiv(self.data.batch_size, self.backend.row_shards * self.microbatches)

    def training_bytes(self) -> dict[str, int]:
        found = {"weights": bytes_on_a_device(self.session.layout)}
        if self.state is None:
            return found
        assert self.session.task.learner
        weights = trees.flatten(self.session.layout)
        trainable = [weights[name] for name in self.session.task.trainable(weights)]
        found["optimizer"] = bytes_on_a_device(self.state) - found["weights"]
        # Accumulation holds a sum beside the latest.
        found["gradients"] = bytes_on_a_device(trainable) * min(self.microbatches, 2)
        if isinstance(self.model, Decoder):
            sizes = self.rows_on_a_device, self.row["inputs"].shape[1], self.backend.sizes
            found["activations"] = costs.activation_bytes(self.model.config, *sizes)
            found["working copy"] = found["weights"]  # Stacked for a scan, or narrowed.
        return found

    def cache_bytes(self) -> tuple[int, int, int] | None:
        """The decode slots, their context, and the KV cache on a device if all are full."""
        if not isinstance(self.model, Decoder):
            return None
        try:
            config, spec = self.model.config, self.model.cache_spec()
        except UserError:  # A layer that cannot decode may still be trained.
            return None
        settings = EngineSettings(**values_of(EngineSettings, self.session.experiment))
        dtype = config.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        context = settings.decode_context or config.architecture.context
        tokens = (settings.num_pages or 0) * settings.page_size or settings.decode_slots * context
        size = tokens * token_bytes(spec, dtype)
        return settings.decode_slots, context, size // self.backend.sizes["tensor"]

    def compile(self) -> tuple[int, dict[str, tuple[int, int]]]:
        """The compiler's bytes on a device, and each kind of collective's count and bytes."""
        if self.state is None:
            raise UserError("--compile compiles the training step, and there is no training set.")
        rows = self.rows_on_a_device * self.microbatches * self.backend.row_shards
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (rows, *x.shape[1:]),
                jax.dtypes.canonicalize_dtype(x.dtype),
                sharding=self.backend.by_rows,
            ),
            self.row | {"row_ids": np.zeros(1, np.int32)},
        )
        step = functools.partial(train_step, self.session.task, self.backend, self.microbatches)
        update: Any = self.backend.compile_update(step, self.state)
        compiled = update.lower(self.state, batch).compile()
        memory, found = compiled.memory_analysis(), collections.defaultdict(list)
        for result, kind in _COLLECTIVE.findall(compiled.as_text()):
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
            found[kind].append(
                sum(
                    int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
                    for bits, shape in arrays
                )
            )
        held = (
            memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        )
        return held + memory.temp_size_in_bytes, {
            k: (len(n), sum(n)) for k, n in sorted(found.items())
        }
