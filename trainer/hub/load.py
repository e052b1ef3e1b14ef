"""Published weights, read shard by shard straight into their shardings."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from operator import not_
from typing import Any

import jax
import numpy as np

from ..core import console, files, trees
from ..core.errors import UserError
from ..models.families import table
from ..models.families.common import Family, HubConfig, Tensor
from ..models.lora import TABLES
from . import folder, heads, quantized_files
from .adapter import Adapter
from .quantized_files import LazyTensor
from .sentence_modules import SentenceModules

_FLOATS = ("F16", "BF16", "F32", "F64")
_READERS = 4
_BY_TOKEN = (*TABLES, "output_bias")


@dataclasses.dataclass(frozen=True)
class HubWeights:
    """A published model: its name or folder, and its settings."""

    name: str
    config: HubConfig
    """As Transformers resolves it."""
    written_config: HubConfig
    generation_config: HubConfig
    skip: Sequence[str] = ()
    """Patterns of our weights that are not to be read."""
    adapter: Adapter | None = None
    new_tokens: range = range(0)
    """Their rows of the tables start as the mean of the earlier ones."""
    labels: Sequence[str] = ()
    """With any, it is read as a classifier, and keeps its own head if that has the same."""
    sentence_modules: SentenceModules | None = None

    @property
    def family(self) -> Family:
        return table.get_family(self.config["model_type"])

    def names(self) -> set[str]:
        return {name for tensor in self._split_tensors()[0] for name in tensor.weights}

    @property
    def tensors(self) -> list[Tensor]:
        """All that it may have values for. Its files may lack the pooler."""
        family, arch = self.family, table.architecture_of(self.config)
        if not self.labels:
            return [*family.tensors(arch), *itertools.chain(*self._dense_tensors.values())]
        has_head = self._has_its_head and not (self.adapter and self.adapter.labels)
        return [
            t for t in family.classifier_tensors(arch) if has_head or t not in family.classifier
        ]

    @property
    def own_labels(self) -> list[str]:
        """Those of its head. A language model has none."""
        return (self.adapter and self.adapter.labels) or heads.labels_in(self.written_config)

    @property
    def _has_its_head(self) -> bool:
        """A head with one output fits whatever its label is called."""
        return list(self.labels) == self.own_labels or len(self.labels) == len(self.own_labels) == 1

    @property
    def _dense_tensors(self) -> dict[str, list[Tensor]]:
        return self.sentence_modules.tensors() if self.sentence_modules and not self.labels else {}

    def _dense_files(self) -> dict[str, pathlib.Path]:
        names, modules = tuple(self._dense_tensors), self.sentence_modules
        return {name: folder.find(modules.name, names) / name for name in names if modules}

    def fingerprint(self) -> str:
        paths = [path.resolve() for path in folder.weight_files(self.name)]
        paths += [path.resolve() for path in self._dense_files().values()]
        paths += [self.adapter.path.resolve()] if self.adapter else []
        states = [(str(path), path.stat()) for path in paths if path.exists()]
        return files.digest([(p, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in states])

    def is_bfloat16(self) -> bool:
        """Whether every matrix is stored so, and loses nothing in that dtype."""
        with self._tensors() as stored:
            matrices = [tensor for tensor in stored.values() if len(tensor.get_shape()) > 1]
            is_narrow = all(tensor.get_dtype() == "BF16" for tensor in matrices)
        return is_narrow and not (self.adapter and self.adapter.tokens)

    def load(
        self, wanted: Mapping[str, Any], hold: Callable[[str, Any], Any] = lambda name, array: array
    ) -> dict[str, Any]:
        arch, (tensors, skipped) = table.architecture_of(self.config), self._split_tensors()
        if unplaced := [
            name for tensor in tensors for name in tensor.weights if name not in wanted
        ]:
            raise UserError(
                f"{self.name} has weights that the model's layers lack: {trees.some(unplaced)}. "
                "To do without them, list them in warm_start_skip."
            )
        if self.own_labels and not self.labels:
            raise UserError(
                f"{self.name} is a sequence classifier. Use hf.Classifier or hf.RewardModel."
            )
        with self._tensors() as stored:
            family, own = self.family, self.family.tensors(arch)
            self._drop_copies(own, stored)
            adapters, rows = self.adapter.load(self.tensors, wanted) if self.adapter else ({}, {})
            if self.adapter and self.labels:
                adapters |= self.adapter.head(wanted, with_classifier=self._has_its_head)
            is_new = not self.own_labels and not any(t.name in stored for t in family.pooler)
            replaced = [t for t in family.pooler if is_new or t.weights[0] in adapters]
            tensors = [t for t in tensors if t not in replaced]
            others = [*family.pooler, *((*own, *family.classifier) if self.labels else ())]
            for tensor in {*skipped, *others} - set(tensors):
                for name in tensor.names:
                    stored.pop(name, None)
            for tensor in (
                t for t in tensors if (self.new_tokens or rows) and t.weights[0] in _BY_TOKEN
            ):
                if (old := stored.get(tensor.name)) and old.get_shape()[0] == arch.vocab_size:
                    stored[tensor.name] = self._grown(
                        old[:], wanted[tensor.weights[0]], rows.get(tensor.weights[0])
                    )
            self._check(tensors, stored, wanted)
            # `hold` runs here, in order, since all processes must run its programs together.
            with (
                concurrent.futures.ThreadPoolExecutor(_READERS) as pool,
                console.Progress(f"reading {self.name}", len(tensors), "tensor") as progress,
            ):
                read, found = functools.partial(_read, stored=stored, wanted=wanted), {}
                for name, array in adapters.items():
                    found[name] = hold(name, _placed(array.__getitem__, wanted[name]))
                for arrays in pool.map(read, tensors, buffersize=2 * _READERS):
                    found |= {name: hold(name, x) for name, x in arrays.items()}
                    progress.advance()
                return found

    def _drop_copies(self, tensors: Sequence[Tensor], stored: dict[str, Any]) -> None:
        """A file may hold a tied weight under any of its names, or under several."""
        names = {tensor.weights[0]: tensor.name for tensor in tensors}
        for name, weight in self.family.copies:
            if name in stored and name not in names.values() and weight in names:
                copy = stored.pop(name)
                tied = stored.setdefault(names[weight], copy)
                if tied is not copy and not np.array_equal(copy[:], tied[:]):
                    raise UserError(f"{self.name} ties its embeddings, yet {name} differs.")

    def _grown(self, old: np.ndarray, wanted: Any, given: np.ndarray | None) -> LazyTensor:
        tokens = self.new_tokens
        grown = np.pad(
            old.astype(np.float32), [(0, wanted.shape[0] - len(old)), (0, 0)][: old.ndim]
        )
        if tokens:
            grown[tokens.start : tokens.stop] = grown[: tokens.start or None].mean(0)
        if self.adapter and given is not None:
            if max(own := self.adapter.tokens) >= len(grown) or given.shape != grown[own].shape:
                raise UserError(f"{self.adapter.name}: its token rows do not fit the model.")
            grown[own] = given
        return LazyTensor(grown.__getitem__, list(grown.shape), "F32")

    def _split_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those to read, and those to skip."""
        tensors = self.tensors
        names = [name for tensor in tensors for name in tensor.weights]
        skipped = {
            n for pattern in self.skip for n in trees.matching("warm_start_skip", pattern, names)
        }
        is_read = [skipped.isdisjoint(tensor.weights) for tensor in tensors]
        return list(compress(tensors, is_read)), list(compress(tensors, map(not_, is_read)))

    @contextlib.contextmanager
    def _tensors(self) -> Iterator[dict[str, Any]]:
        """Each tensor by its full name, still unread."""
        family, stored, left_out = self.family, {}, self.family.left_out(self.config)
        # A mapped file stays in memory once read, but only that way can a shard be read alone.
        backend = "pread" if jax.device_count() == 1 else "mmap"
        with contextlib.ExitStack() as stack:
            for path in folder.weight_files(self.name):
                file = stack.enter_context(folder.open_weights(path, backend=backend))
                found: dict[str, Any] = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                if any(tensor.get_dtype() == quantized_files.FP8 for tensor in found.values()):
                    found |= quantized_files.fp8_tensors(path)
                for in_file, tensor in found.items():
                    name = family.tensor_name(in_file)
                    if start := next(filter(name.startswith, left_out), None):
                        console.say_once(f"{self.name}: the tensors {start}* are left out.")
                    elif not re.search(family.buffers, name):
                        stored[name] = tensor
            for name, path in self._dense_files().items():
                file = stack.enter_context(folder.open_weights(path))
                stored |= {f"{name}:{key}": file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            yield quantized_files.widened(stored, self.config)

    def _check(
        self, tensors: list[Tensor], stored: dict[str, Any], wanted: Mapping[str, Any]
    ) -> None:
        expected = {name for tensor in tensors for name in tensor.names}
        faults = {"lacks": expected - stored.keys(), "has unused": stored.keys() - expected}
        for fault, names in faults.items():
            if names:
                raise UserError(f"{self.name} {fault} tensors ({len(names)}): {sorted(names)[:5]}.")
        for tensor in tensors:
            shape = list(wanted[tensor.weights[0]].shape)
            shape[tensor.output_axis] = sum(tensor.sizes(wanted))
            shape = _as_stored(tensor, shape[bool(tensor.experts) :])
            for name in tensor.names:
                found = stored[name]
                if found.get_shape() != shape or found.get_dtype() not in _FLOATS:
                    raise UserError(
                        f"{self.name}: {name} is {found.get_dtype()}{found.get_shape()}, "
                        f"but the model calls for floats of shape {shape}."
                    )


def _as_stored[T](tensor: Tensor, by_axis: list[T]) -> list[T]:
    return [*by_axis[:-2], *by_axis[:-3:-1]] if tensor.transposed else by_axis


def _placed(read_shard: Callable[[Any], np.ndarray], target: Any) -> jax.Array:
    return jax.make_array_from_callback(
        target.shape,
        target.sharding,
        lambda index: np.ascontiguousarray(read_shard(index), target.dtype),
    )


def _read(tensor: Tensor, stored: Any, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    def read_weight(outputs: np.ndarray, target: Any) -> jax.Array:
        def read_shard(index: Any) -> np.ndarray:
            spans = [range(size)[part] for part, size in zip(index, target.shape, strict=True)]
            slices = [slice(span.start, span.stop) for span in spans]
            axis = tensor.output_axis
            own = outputs[slices[axis]]
            slices[axis] = slice(int(own[0]), int(own[-1]) + 1)
            if tensor.experts:
                part = tuple(_as_stored(tensor, slices[1:]))
                x = np.stack([stored[name][part] for name in tensor.names[slices[0]]])
            else:
                x = stored[tensor.name][tuple(_as_stored(tensor, slices))]
            x = x.mT if tensor.transposed else x
            return x if x.shape[axis] == len(own) else x.take(own - own[0], axis)

        return _placed(read_shard, target)

    places = zip(tensor.weights, tensor.outputs(wanted), strict=True)
    return {name: read_weight(outputs, wanted[name]) for name, outputs in places}
