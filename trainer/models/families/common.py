"""What a family of published models must tell about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import fiddle as fdl

from ...core.errors import UserError
from ..config import Architecture, block_config
from ..decoder import Decoder

HubConfig = dict[str, Any]

_OF_THE_OLD_FOLDER = ("auto_map", "transformers_version")
_REWRITTEN = ("rope_scaling", "layer_types")
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
}


class Tensor(NamedTuple):
    """A tensor in a Hugging Face file, and the weights of ours that it stacks by output."""

    name: str
    weights: tuple[str, ...]
    transposed: bool = False
    experts: int = 0
    """With any, ours is a stack of so many tensors, each with its number for the `{}` in `name`."""

    @property
    def names(self) -> list[str]:
        return [self.name.format(number) for number in range(self.experts)] or [self.name]


@dataclasses.dataclass(frozen=True)
class Family:
    """How the models of one Hugging Face `model_type` map onto the decoder."""

    model_type: str
    class_name: str
    """Of its language model in Transformers."""
    read_config: Callable[[HubConfig], Architecture]
    """Takes a config that Transformers has resolved. It may return a subclass with more fields."""
    tensors: Callable[[Architecture], list[Tensor]]
    write_config: Callable[[Architecture], HubConfig] | None = None
    """Without it, only models that came from this family can be exported to it."""
    block: Callable[[fdl.Config, Any, int], fdl.Config] | None = None
    """Changes the config of the standard block, given the architecture and the block's index."""
    decoder: type[Decoder] = Decoder
    base_prefix: str = "model."
    """Files saved from the bare model lack this at the start of each name."""
    buffers: str = r"\.rotary_emb\.inv_freq$"
    """A pattern for tensors that older files hold although they follow from the config."""

    def block_config(self, arch: Architecture, index: int) -> fdl.Config:
        return self.block(block_config(arch), arch, index) if self.block else block_config(arch)

    def config_for(self, arch: Architecture, original: HubConfig) -> HubConfig | None:
        """The config.json for an export, which keeps the other settings of `original`."""
        kept = {key: value for key, value in original.items() if key not in _OF_THE_OLD_FOLDER}
        if self.write_config is None:
            return kept if original.get("model_type") == self.model_type else None
        kept = {key: value for key, value in kept.items() if key not in _REWRITTEN}
        names = {"model_type": self.model_type, "architectures": [self.class_name]}
        return kept | self.write_config(arch) | names


def read_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unsupported("the activation", name)
    return _ACTIVATIONS[name]


def write_activation(ours: str) -> str:
    return next(name for name, meaning in _ACTIVATIONS.items() if meaning == ours)


def require(config: HubConfig, supported: Mapping[str, Any]) -> None:
    """Refuses a config in which one of these settings has another value."""
    for key, value in supported.items():
        if config.get(key) is not None and config[key] != value:
            raise unsupported(key, config[key])


def unsupported(setting: str, value: Any) -> UserError:
    return UserError(f"config.json sets {setting} to {value!r}, which meshloop does not implement.")


def head_tensors(arch: Architecture) -> list[Tensor]:
    return [] if arch.tie_embeddings else [Tensor("lm_head.weight", ("unembedding",))]
