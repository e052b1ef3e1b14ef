"""An experiment, built and laid out on the devices: what every mode starts from."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any

import fiddle as fdl
import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from ..backends.base import Backend
from ..backends.feed import Fed, feed, rows_in_a_batch, take_apart
from ..backends.mesh import make_mesh
from ..backends.pmap import PmapBackend
from ..backends.spmd import SpmdBackend
from ..checkpoints.reader import Checkpoint
from ..config import overrides
from ..config.build import build
from ..config.experiment import Experiment
from ..core import axes, console, trees
from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..core.protocols import Batch, ChecksMesh, Dataset, HasExampleBatch, PackingDataset, Tree
from ..data.text.group_dataset import GroupDataset
from ..inference.settings import EngineSettings, values_of
from ..inference.weights import Packer
from ..kernels import tuning
from ..kernels.quantized import is_quantized
from ..models import lora
from ..models.answers import can_share_prompts
from ..models.decoder import Decoder
from ..tasks.learner import Learner
from ..tasks.task import Task, TrainState
from .companions import Companions
from .frozen import quantize_into, quantized_shapes
from .memory import StepPlan, Workload, choose_plan
from .resolve import resolve

REFERENCE = "reference"
"""The key in a checkpoint's assets that records the objective, and its reference model's source."""


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's weights at one step."""

    step: int
    id: str
    params: Tree
    key: Any
    """The data of the run's random key."""
    model_state: Tree = dataclasses.field(default_factory=dict)
    """The model's collections beside `params`."""
    reference: dict[str, Any] = dataclasses.field(default_factory=dict)
    companions: dict[str, Tree] = dataclasses.field(default_factory=dict)
    """Both as in `TrainState`, where they are needed."""

    @property
    def variables(self) -> Tree:
        return {"params": self.params, **self.model_state}


class Session:
    """A resolved experiment's task and datasets, built for one backend."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: ConfigDict,
        roles: Collection[str],
        backend: Backend | None = None,
    ) -> None:
        """Builds the task and the datasets of the given `roles`: train, eval or decode."""
        self.experiment, self.runtime = experiment.frozen(), runtime
        overrides.refuse_unused(experiment)
        overrides.warn_of_unused_knobs(experiment)
        self.backend: Backend = backend or (
            PmapBackend()
            if experiment.mesh is None
            else SpmdBackend(make_mesh(experiment.mesh, experiment.dcn_mesh))
        )
        training, evaluation = split_datasets(experiment)
        self.configs = {
            "train": training,
            "eval": evaluation,
            "decode": list(experiment.decoder_datasets()),
        }
        self.configs = {role: configs for role, configs in self.configs.items() if role in roles}
        self.configs["task"] = [experiment.task()]
        built = build(self.configs)
        self.task: Task = built.pop("task")[0]
        if self.task.learner and "train" in roles:
            self.task.learner = _with_overrides(self.task.learner, experiment)
        self.datasets: dict[str, list[Any]] = built
        for role, datasets in built.items():
            _check_datasets(role, datasets, self.backend.sizes["sequence"])
        if isinstance(self.task.model, ChecksMesh):
            self.task.model.check_mesh(self.backend.sizes)
        for data in (x for each in built.values() for x in each if isinstance(x, GroupDataset)):
            data.shares_prompts &= can_share_prompts(self.task.model)
            data.stores_reference = self.task.has_stored_reference
        self._computes_loss = bool({"train", "eval"} & set(roles))
        sessions = {
            name: Session(resolve(own, None, training=False), runtime, (), self.backend)
            for name, own in (experiment.companions() if self._computes_loss else {}).items()
        }
        self.companions = Companions(
            sessions, experiment.assets.values if "train" in roles else None
        )
        self.task.companions = self.companions.models_in_step()

    @property
    def continues_its_objective(self) -> bool:
        """Whether the checkpoint that it was resolved with was trained by the same objective."""
        record = self.experiment.assets.values.get(REFERENCE, {})
        return record.get("objective") == type(self.task.objective).__name__

    @functools.cached_property
    def float_layout(self) -> Tree:
        """The weights as abstract arrays with shardings, as the model creates them."""
        return self.backend.lay_out(self._boxed_shapes)

    @functools.cached_property
    def layout(self) -> Tree:
        """`float_layout` as the weights are stored on the devices, with frozen ones quantized."""
        if not self.frozen_forms:
            return self.float_layout
        return self.backend.lay_out(quantized_shapes(self._boxed_shapes, self.frozen_forms))

    @functools.cached_property
    def frozen_forms(self) -> dict[str, str]:
        return self.task.frozen_forms(trees.flatten(self.float_layout))

    @functools.cached_property
    def state_layout(self) -> TrainState:
        """The training state as abstract arrays. Optimizer state is sharded like its parameter."""
        shapes = jax.eval_shape(self.init_state, self.layout, np.uint32(0))
        weights = trees.flatten(self.layout)

        def lay_out(path: Any, array: Any) -> jax.ShapeDtypeStruct:
            weight = weights.get(getattr(path[-1], "key", ""))
            is_alike = weight and weight.shape == array.shape
            sharding = weight.sharding if weight and is_alike else self.backend.replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map_with_path(lay_out, shapes).replace(params=self.layout)

    def init_state(self, params: Tree, seed: Any) -> TrainState:
        """The state of a run that starts from `params`."""
        return self.task.init_state(params, seed).replace(model_state=self._init_model_state(seed))

    def hold(self, name: str, array: Any) -> Any:
        """Quantizes the weight, if `frozen_dtype` applies to it."""
        if name not in self.frozen_forms or is_quantized(array):
            return array
        layout = functools.reduce(operator.getitem, name.split("."), self.layout)
        return quantize_into(layout, array, self.frozen_forms[name])

    def complete(self, given: dict[str, Any]) -> Tree:
        """All the weights: those `given` by name, and fresh ones for the rest."""
        weights = given | self._drawn(given)
        return trees.fill(self.float_layout, {n: self.hold(n, x) for n, x in weights.items()})

    def plan(self, dataset: Dataset, row: Callable[[], Batch]) -> StepPlan:
        """How steps on `dataset` fit the devices. For training, the task takes the remat chosen."""
        state = self.state_layout if dataset.is_training and self.task.learner else None
        rows = cdiv(rows_in_a_batch(dataset), self.backend.row_shards)
        held = state or self.layout, self.companions.layouts(), isinstance(dataset, PackingDataset)
        work = Workload(self.task, self.backend, self.float_layout, *held)
        plan = choose_plan(work, row, rows, self.experiment.microbatches)
        if state:
            self.task.model = plan.model
        return plan

    def feed(
        self, dataset: Dataset, start: int = 0, stop: int | None = None
    ) -> tuple[Generator[Fed], int]:
        """The dataset's batches on the devices, and the number of microbatches in each."""
        count = self.microbatches(dataset)
        return feed(dataset, self.backend, count, start, self.runtime.prefetch_batches, stop), count

    def microbatches(self, dataset: Dataset) -> int:
        plan = self.plan(dataset, lambda: first_row(dataset))
        if dataset.is_training and plan.memory:
            console.say(plan.describe(self.backend.memory))
        return plan.microbatches

    def weights(
        self, checkpoint: Checkpoint | None, dtype: str | None = None, for_engine: bool = False
    ) -> Weights:
        """A checkpoint's weights, or else the pretrained ones, without optimizer state. With
        `for_engine` they may be packed for the CPU's kernels, and then serve only for decoding."""
        packer = self._packer() if for_engine else None
        wanted, key = trees.flatten(self.layout), np.array([0, self.experiment.seed], np.uint32)
        self.backend.require_room(trees.with_float_dtype(wanted, dtype))
        if checkpoint is None:
            params = self._pretrained(dtype, packer)
            return Weights(
                *self.identify(None), params, key, companions=self.companions.weights_in_step()
            )
        require_same_weights(checkpoint, wanted)
        names = {name: stored_name(checkpoint, name, self.experiment.use_ema) for name in wanted}
        rest = {"rng": key, "model_state": jax.eval_shape(self._init_model_state, np.uint32(0))}
        abstract = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.backend.replicated), rest
        )
        by_stored_name = {names[name]: array for name, array in wanted.items()}
        restored = checkpoint.restore(by_stored_name | trees.flatten(abstract), dtype)
        params = trees.fill(self.layout, {n: restored.pop(stored) for n, stored in names.items()})
        if packer:
            params = trees.flatten(params, is_quantized)
            for name in list(params):
                packer.add(name, params.pop(name))
            params = packer.result()
        rest = trees.fill(rest, restored)
        own = params, np.asarray(rest["rng"]), rest["model_state"]
        frozen = self._reference_in(checkpoint), self.companions.weights_in_step()
        return Weights(*self.identify(checkpoint), *own, *frozen)

    def identify(self, checkpoint: Checkpoint | None) -> tuple[int, str]:
        """The step and id that `weights` would have, without reading them."""
        if checkpoint:
            return checkpoint.step, checkpoint.manifest.id
        assert self.task.pretrained
        return 0, self.task.pretrained.fingerprint()

    def config_of(self, dataset: Any) -> fdl.Config:
        return next(
            config
            for role, built in self.datasets.items()
            for config, each in zip(self.configs[role], built, strict=True)
            if each is dataset
        )

    def describe(self) -> str:
        count = sum(math.prod(array.shape) for array in jax.tree.leaves(self.float_layout))
        return f"{self.experiment.qualified_name()}: {count:,} parameters on {self.backend}"

    def config_text(self) -> str:
        from fiddle import printing

        knobs = [f"{name} = {value!r}" for name, value in self.experiment.knob_values().items()]
        configs = [
            f"# {role}\n{printing.as_str_flattened(config, include_types=False)}"
            for role, configs in self.configs.items()
            for config in configs
        ]
        return (
            "\n\n".join([f"# {self.experiment.qualified_name()}\n" + "\n".join(knobs), *configs])
            + "\n"
        )

    def _reference_in(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if not (self._computes_loss and self.task.keeps_reference):
            return {}
        stored = (name.partition(".") for name in checkpoint.manifest.arrays)
        names, layout = [x[2] for x in stored if x[0] == "reference"], trees.flatten(self.layout)
        found = checkpoint.restore({f"reference.{n}": layout[n] for n in names}) if names else {}
        return {name: found[f"reference.{name}"] for name in names}

    def _pretrained(self, dtype: str | None, packer: Packer | None) -> Tree:
        source, floats = self.task.pretrained, trees.flatten(self.float_layout)
        assert source
        floats = trees.with_float_dtype(floats, dtype)
        if packer and source.is_bfloat16():
            narrow = floats.keys() & self.task.model.matrix_names()
            floats |= trees.with_float_dtype({n: floats[n] for n in narrow}, "bfloat16")

        def take(name: str, array: Any) -> Any:
            return packer.add(name, self.hold(name, array)) if packer else self.hold(name, array)

        loaded = source.load(floats, take)
        if drawn := [n for n in floats if n not in loaded and not lora.is_adapter(n)]:
            console.say(f"The pretrained model lacks {trees.some(drawn)}, so these are random.")
        loaded |= {name: take(name, array) for name, array in self._drawn(loaded).items()}
        return packer.result() if packer else trees.fill(self.float_layout, loaded)

    def _drawn(self, given: Collection[str]) -> dict[str, Any]:
        """Randomly initialized values for the weights that are not `given`."""
        missing = {n: x for n, x in trees.flatten(self.float_layout).items() if n not in given}

        def draw(_: None, seed: Any) -> dict[str, Any]:
            fresh = trees.flatten(nn.unbox(self._init_params(seed)))
            return {name: fresh[name] for name in missing}

        return self.backend.create(draw, missing, None, self.experiment.seed) if missing else {}

    def _packer(self) -> Packer | None:
        model, devices = self.task.model, self.backend.first_replica().size
        if not (isinstance(model, Decoder) and tuning.packs_weights(devices)):
            return None
        return Packer(
            model, self.layout, EngineSettings(**values_of(EngineSettings, self.experiment))
        )

    @functools.cached_property
    def _boxed_shapes(self) -> Tree:
        return jax.eval_shape(self._init_params, np.uint32(0))

    def _init_params(self, seed: Any) -> Tree:
        # The complement gives a random stream apart from dropout's.
        return self.task.init_params(jax.random.key(~seed), self._example_batch)

    def _init_model_state(self, seed: Any) -> Tree:
        if not (self.layout and self.task.has_model_state):  # `layout` sets that flag.
            return {}
        return nn.unbox(self.task.init_model_state(jax.random.key(~seed), self._example_batch))

    @functools.cached_property
    def _example_batch(self) -> Batch:
        if isinstance(self.task.model, HasExampleBatch):
            return self.task.model.example_batch()
        built = self.datasets.get("train") or self.datasets.get("eval")
        training, evaluation = split_datasets(self.experiment)
        for dataset in built or build((evaluation + training)[:1]):
            if not built:
                dataset.prepare(self.runtime)
            return first_row(dataset)
        raise UserError(f"{type(self.task.model).__name__} needs example_batch() for this mode.")


def split_datasets(experiment: Experiment) -> tuple[list[fdl.Config], list[fdl.Config]]:
    configs = list(experiment.datasets())
    training = [config for config in configs if getattr(config, "is_training", False)]
    return training, [config for config in configs if not getattr(config, "is_training", False)]


def first_row(dataset: Dataset) -> Batch:
    if isinstance(dataset, PackingDataset) and (row := dataset.blank_row()):
        return row
    batch = next(dataset.batches(0, range(1)), None)
    if batch is None:
        raise UserError(f"The dataset {dataset.name} is empty.")
    return take_apart(dataset, batch, 1)[0]


def stored_name(checkpoint: Checkpoint, weight: str, use_ema: bool) -> str:
    has_average = use_ema and f"ema.{weight}" in checkpoint.manifest.arrays
    return f"ema.{weight}" if has_average else f"params.{weight}"


def require_same_weights(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> None:
    arrays = checkpoint.manifest.arrays
    stored = {n.removeprefix("params."): x[0] for n, x in arrays.items() if n.startswith("params.")}
    reshaped = [
        f"{name} ({stored[name]} there, {list(x.shape)} here)"
        for name, x in wanted.items()
        if stored.get(name, list(x.shape)) != list(x.shape)
    ]
    faults = {
        "It holds weights that this model lacks": [name for name in stored if name not in wanted],
        "The model needs weights that it lacks": [name for name in wanted if name not in stored],
        "Their shapes differ in": reshaped,
    }
    if found := [f"{fault}: {trees.some(names)}." for fault, names in faults.items() if names]:
        raise UserError(
            f"{checkpoint.path}, saved by {checkpoint.manifest.experiment}, does not fit the "
            f"model's layers. {' '.join(found)}"
        )


def _check_datasets(role: str, datasets: list[Any], sequence_shards: int) -> None:
    names = [dataset.name for dataset in datasets]
    are_plain = all(name.replace("-", "_").isidentifier() for name in names)
    if len(set(names)) < len(names) or not are_plain:
        raise UserError(f"The {role} datasets need distinct, plain names, not {names}.")
    for length in filter(None, (getattr(data, "seq_len", 0) for data in datasets)):
        axes.require_divides("sequence", sequence_shards, length, "tokens of seq_len")


def _with_overrides(learner: Learner, experiment: Experiment) -> Learner:
    """The learner, with the schedule and the optimizer that the experiment overrides, if any."""
    kind = type(experiment)
    if kind.learning_rate_schedule is not Experiment.learning_rate_schedule:
        learner = dataclasses.replace(learner, schedule=experiment.learning_rate_schedule())
    if kind.gradient_transformation is not Experiment.gradient_transformation:
        optimizer = experiment.gradient_transformation(learner.rate_at)
        learner = dataclasses.replace(learner, optimizer=optimizer)
    return learner
