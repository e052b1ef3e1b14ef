"""The `rope_parameters` of a config.json, read and written."""

import math

from ...core.errors import UserError
from ...layers.rope import LongRope, Rope, Yarn
from . import common
from .common import HubConfig

_ORIGINAL = "original_max_position_embeddings"


def read_rope(
    config: HubConfig, rotary_dim: int | None = None, parameters: HubConfig | None = None
) -> Rope:
    """A family that rotates only part of a head gives `rotary_dim`, and one whose layers differ
    gives the `parameters` of one kind."""
    given = parameters or config["rope_parameters"]
    if rotary_dim is None:
        common.require(given, {"partial_rotary_factor": 1.0})
    theta, kind = float(given["rope_theta"]), given["rope_type"]
    if kind in ("default", "linear"):
        return Rope(theta, given["factor"] if kind == "linear" else 1.0, rotary_dim=rotary_dim)
    if kind not in ("llama3", "yarn", "longrope"):
        raise common.unsupported("the RoPE scaling", kind)
    original = (None if parameters else config.get(_ORIGINAL)) or given[_ORIGINAL]
    factor = given.get("factor") or config["max_position_embeddings"] / original
    if kind == "llama3":
        band = given["low_freq_factor"], given["high_freq_factor"]
        return Rope(theta, factor, original, *band, rotary_dim)
    if kind == "longrope":
        # Some folders' own code scales the two sets apart, which Transformers does not do.
        common.require(given, {"short_mscale": None, "long_mscale": None})
        size = rotary_dim or config.get("head_dim") or head_size(config)
        if not len(given["short_factor"]) == len(given["long_factor"]) == size // 2:
            raise UserError(f"config.json needs {size // 2} of short_factor and of long_factor.")
        return LongRope(
            theta,
            factor,
            original,
            rotary_dim=rotary_dim,
            amplitude=_or(given.get("attention_factor"), _long_amplitude(factor, original)),
            short_factors=tuple(given["short_factor"]),
            long_factors=tuple(given["long_factor"]),
        )
    amplitude = yarn_amplitude(factor)
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = (yarn_amplitude(factor, given[key]) for key in ("mscale", "mscale_all_dim"))
        amplitude = above / below
    return Yarn(
        theta,
        factor,
        original,
        low_freq_factor=given.get("beta_slow") or 1.0,
        high_freq_factor=given.get("beta_fast") or 32.0,
        rotary_dim=rotary_dim,
        amplitude=_or(given.get("attention_factor"), amplitude),
        truncate=given.get("truncate", True),
    )


def read_partial_rope(config: HubConfig) -> Rope:
    """For a family that follows `partial_rotary_factor`."""
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    size = config.get("head_dim") or head_size(config)
    rotated = int(size * share)
    if rotated % 2 or not 0 < rotated <= size:
        raise common.unsupported("partial_rotary_factor", share)
    return read_rope(config, rotated)


def write_rope(rope: Rope) -> HubConfig:
    """Both schemas, since a reader of one silently ignores the other."""
    scaling = _write_scaling(rope)
    parameters = {"rope_type": "default", **scaling, "rope_theta": rope.theta}
    older = {"rope_theta": rope.theta, **({"rope_scaling": parameters} if scaling else {})}
    return {**older, "rope_parameters": parameters}


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def head_size(config: HubConfig) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def _write_scaling(rope: Rope) -> HubConfig:
    if not rope.original_context:
        return {"rope_type": "linear", "factor": rope.factor} if rope.factor != 1 else {}
    own: HubConfig
    if isinstance(rope, Yarn):
        own = {"rope_type": "yarn", "truncate": rope.truncate}
        own |= {"beta_slow": rope.low_freq_factor, "beta_fast": rope.high_freq_factor}
        usual = yarn_amplitude(rope.factor)
    elif isinstance(rope, LongRope):
        own = {"rope_type": "longrope"}
        own |= {"short_factor": list(rope.short_factors), "long_factor": list(rope.long_factors)}
        usual = _long_amplitude(rope.factor, rope.original_context)
    else:
        own = {"rope_type": "llama3", "low_freq_factor": rope.low_freq_factor}
        own["high_freq_factor"], usual = rope.high_freq_factor, rope.amplitude
    own |= {"attention_factor": rope.amplitude} if rope.amplitude != usual else {}
    return own | {"factor": rope.factor, _ORIGINAL: rope.original_context}


def _long_amplitude(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), original))


def _or(given: float | None, default: float) -> float:
    return default if given is None else given
