"""What a family of published models must tell about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...core.errors import UserError
from ..config import Architecture

HubConfig = dict[str, Any]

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
    model_type: str
    class_name: str
    read_config: Callable[[HubConfig], Architecture]
    """Takes a config that Transformers has resolved."""
    write_config: Callable[[Architecture], HubConfig]
    tensors: Callable[[Architecture], list[Tensor]]
    base_prefix: str
    """Files saved from the bare model lack this at the start of each name."""
    buffers: str
    """A pattern for tensors that older files hold although they follow from the config."""

    def write(self, shape: Architecture) -> HubConfig:
        names = {"model_type": self.model_type, "architectures": [self.class_name]}
        return self.write_config(shape) | names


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


def head_tensors(shape: Architecture) -> list[Tensor]:
    return [] if shape.tie_embeddings else [Tensor("lm_head.weight", ("unembedding",))]
