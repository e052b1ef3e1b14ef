"""Published weights that are stored in few bits, widened a slice at a time as they are read."""

import dataclasses
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..models.families.common import HubConfig, require, unsupported

FP8 = "F8_E4M3"
_FP4_VALUES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4_VALUES, 16), np.repeat(_FP4_VALUES, 16)], axis=1)
"""The two numbers in each byte. That of the low four bits comes first."""
_FP4_GROUP, _EXPONENT_BIAS = 32, 127


@dataclasses.dataclass
class LazyTensor:
    """Stands for a tensor in a file. `read` gets a slice with both ends for each axis."""

    read: Callable[[tuple[slice, ...]], np.ndarray]
    shape: list[int]
    dtype: str

    def __getitem__(self, index: Any) -> np.ndarray:
        given = index if isinstance(index, tuple) else (index,)
        given += (slice(None),) * (len(self.shape) - len(given))
        return self.read(
            tuple(slice(*x.indices(n)) for x, n in zip(given, self.shape, strict=True))
        )

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return self.dtype


def check(config: HubConfig) -> None:
    """Refuses a `quantization_config` that is not implemented."""
    settings = config.get("quantization_config")
    if settings is None:
        return
    if not isinstance(settings, dict) or settings.get("quant_method") not in ("mxfp4", "fp8"):
        raise unsupported("quantization_config", settings)
    if settings["quant_method"] == "fp8":
        require(settings, {"activation_scheme": "dynamic", "fmt": "e4m3"})
        _block_size(settings)


def widened(stored: dict[str, Any], config: HubConfig) -> dict[str, Any]:
    """With one tensor of floats in place of each pair of values and scales."""
    settings, result = config.get("quantization_config") or {}, dict(stored)
    for name, tensor in stored.items():
        if settings.get("quant_method") == "fp8" and tensor.get_dtype() == FP8:
            scales = _scales(result, name, f"{name}_scale_inv")
            result[name] = _fp8(name, tensor, scales, _block_size(settings))
        elif settings.get("quant_method") == "mxfp4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            if stem in stored:
                raise UserError(f"The model has both {stem} and {name}.")
            result[stem] = _mxfp4(name, result.pop(name), _scales(result, name, f"{stem}_scales"))
    return result


def fp8_tensors(path: pathlib.Path) -> dict[str, LazyTensor]:
    """Those of a file that safetensors has checked. Its reader gives NumPy none of this dtype."""
    file = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    found = {}
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__" and entry["dtype"] == FP8:
            values = file[start:][slice(*entry["data_offsets"])].view(jnp.float8_e4m3fn)
            found[name] = LazyTensor(
                values.reshape(entry["shape"]).__getitem__, entry["shape"], FP8
            )
    return found


def _block_size(settings: HubConfig) -> tuple[int, int]:
    match size := settings.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise unsupported("weight_block_size", size)


def _scales(stored: dict[str, Any], owner: str, name: str) -> Any:
    if name not in stored:
        raise UserError(f"{owner} is quantized, but the model lacks its scales, {name}.")
    return stored.pop(name)


def _fp8(name: str, values: Any, scales: Any, block: tuple[int, int]) -> LazyTensor:
    """Each block has a scale. The last along an axis may be short."""
    shape = values.get_shape()
    grid = [cdiv(size, each) for size, each in zip(shape, block, strict=False)]
    if len(shape) != 2 or scales.get_shape() != grid or scales.get_dtype() not in ("F32", "BF16"):
        raise _misfit(name, values, scales)

    def read(index: tuple[slice, ...]) -> np.ndarray:
        blocks = (np.arange(x.start, x.stop) // each for x, each in zip(index, block, strict=True))
        return values[index].astype(np.float32) * scales[:].astype(np.float32)[np.ix_(*blocks)]

    return LazyTensor(read, shape, "F32")


def _mxfp4(name: str, blocks: Any, scales: Any) -> LazyTensor:
    """`blocks` is [experts, out, groups, 16 bytes], and each group has a power of two. The floats
    that they stand for are [experts, in, out], and exact in bfloat16."""
    shape, dtypes = blocks.get_shape(), {blocks.get_dtype(), scales.get_dtype()}
    if len(shape) != 4 or shape != [*scales.get_shape(), _FP4_GROUP // 2] or dtypes != {"U8"}:
        raise _misfit(name, blocks, scales)

    def read(index: tuple[slice, ...]) -> np.ndarray:
        experts, inputs, outputs = index
        first, skipped = divmod(inputs.start, _FP4_GROUP)
        own = experts, outputs, slice(first, cdiv(inputs.stop, _FP4_GROUP))
        codes, exponents = blocks[own], scales[own].astype(np.int32) - _EXPONENT_BIAS
        x = np.empty((*codes.shape, 2), jnp.bfloat16)
        for expert in range(len(x)):  # One at a time, since float32 for all would be gigabytes.
            x[expert] = np.ldexp(_FP4_PAIRS[codes[expert]], exponents[expert, ..., None, None])
        return x.reshape(*x.shape[:2], -1)[..., skipped : skipped + inputs.stop - inputs.start].mT

    return LazyTensor(read, [shape[0], shape[2] * _FP4_GROUP, shape[1]], "BF16")


def _misfit(name: str, values: Any, scales: Any) -> UserError:
    ours, theirs = (f"{x.get_dtype()}{x.get_shape()}" for x in (values, scales))
    return UserError(f"{name} is {ours} and its scales are {theirs}, unlike quantization_config.")
