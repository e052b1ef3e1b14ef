"""Published weights, read shard by shard straight into their shardings."""

import concurrent.futures
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..core import files
from ..core.errors import UserError
from ..models import families
from ..models.families.common import HubConfig, Tensor
from . import folder

_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclasses.dataclass(frozen=True)
class HubWeights:
    name: str
    config: HubConfig

    def fingerprint(self) -> str:
        paths = [path.resolve() for path in folder.weight_files(self.name)]
        return files.digest(
            [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()]
        )

    def load(self, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
        import safetensors

        family, shape = families.family_of(self.config), families.architecture_of(self.config)
        tensors = family.tensors(shape)
        with contextlib.ExitStack() as stack:
            stored = {}
            for path in folder.weight_files(self.name):
                try:
                    file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
                except (OSError, safetensors.SafetensorError) as error:
                    raise UserError(f"Cannot read {path}: {error}") from None
                for name in file.keys():  # noqa: SIM118
                    if not re.search(family.buffers, name):
                        bare = not name.startswith((family.base_prefix, "lm_head."))
                        stored[family.base_prefix * bare + name] = file.get_slice(name)
            if shape.tie_embeddings and "lm_head.weight" in stored and tensors[0].name in stored:
                if not np.array_equal(stored["lm_head.weight"][:], stored[tensors[0].name][:]):
                    raise UserError(f"{self.name} ties its embeddings, yet lm_head.weight differs.")
                del stored["lm_head.weight"]
            self._check(tensors, stored, wanted)
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                loaded = pool.map(lambda tensor: _read(tensor, stored, wanted), tensors)
                return {name: array for arrays in loaded for name, array in arrays.items()}

    def _check(
        self, tensors: list[Tensor], stored: dict[str, Any], wanted: Mapping[str, Any]
    ) -> None:
        expected = {name for tensor in tensors for name in tensor.names}
        faults = {"lacks": expected - stored.keys(), "has unused": stored.keys() - expected}
        for fault, names in faults.items():
            if names:
                raise UserError(f"{self.name} {fault} tensors ({len(names)}): {sorted(names)[:5]}.")
        for tensor in tensors:
            height, *rest = wanted[tensor.weights[0]].shape[bool(tensor.experts) :]
            shape = [height * len(tensor.weights), *rest][:: -1 if tensor.transposed else 1]
            for name in tensor.names:
                found = stored[name]
                if found.get_shape() != shape or found.get_dtype() not in _FLOATS:
                    raise UserError(
                        f"{self.name}: {name} is {found.get_dtype()}{found.get_shape()}, "
                        f"but config.json calls for floats of shape {shape}."
                    )


def _read(tensor: Tensor, stored: Any, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    def read_weight(place: int, target: Any) -> jax.Array:
        def read_shard(index: Any) -> np.ndarray:
            spans = [range(size)[part] for part, size in zip(index, target.shape, strict=True)]
            slices = [slice(span.start, span.stop) for span in spans]
            if tensor.experts:
                parts = [stored[name][tuple(slices[1:])] for name in tensor.names[slices[0]]]
                return np.stack(parts).astype(target.dtype, copy=False)
            whole, shift = stored[tensor.name], place * target.shape[0]
            slices[0] = slice(spans[0].start + shift, spans[0].stop + shift)
            piece = whole[tuple(slices[::-1])].T if tensor.transposed else whole[tuple(slices)]
            return np.ascontiguousarray(piece, target.dtype)

        return jax.make_array_from_callback(target.shape, target.sharding, read_shard)

    return {name: read_weight(place, wanted[name]) for place, name in enumerate(tensor.weights)}
