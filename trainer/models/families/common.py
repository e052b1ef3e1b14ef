"""What a family of published models must tell about itself."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
import numpy as np

from ...core.errors import UserError
from ..config import Architecture, block_config
from ..decoder import Decoder
from ..transformer import Transformer

HubConfig = dict[str, Any]

_OF_THE_OLD_FOLDER = ("auto_map", "transformers_version", "quantization_config")
_TOKEN_HEAD = r"unembedding$|output_(dense|norm|bias)\b"
_REWRITTEN = ("rope_scaling", "layer_types")
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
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
    stacked: bool = False
    """Whether theirs has a first axis for the experts, as ours has."""
    interleaved: int = 1
    """Into how many runs each weight's outputs are cut. The weights take turns, run by run."""

    @property
    def names(self) -> list[str]:
        return [self.name.format(number) for number in range(self.experts)] or [self.name]

    @property
    def output_axis(self) -> int:
        """In our weights."""
        return int(self.stacked or self.experts > 0)

    def sizes(self, weights: Mapping[str, Any]) -> list[int]:
        """How many outputs each of ours has, given at least their shapes."""
        return [weights[name].shape[self.output_axis] for name in self.weights]

    def outputs(self, weights: Mapping[str, Any]) -> list[np.ndarray]:
        """For each of ours, where its outputs stand among the tensor's."""
        sizes = self.sizes(weights)
        runs = np.arange(sum(sizes)).reshape(self.interleaved, -1)
        ends = np.cumsum(sizes)[:-1] // self.interleaved
        return [part.ravel() for part in np.split(runs, ends, axis=1)]

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """From an array with each weight's outputs to one with the tensor's, not transposed."""
        axis = self.output_axis
        runs = [
            x.reshape(*x.shape[:axis], self.interleaved, -1, *x.shape[axis + 1 :]) for x in parts
        ]
        whole = np.concatenate(runs, axis + 1)
        return whole.reshape(*whole.shape[:axis], -1, *whole.shape[axis + 2 :])


@dataclasses.dataclass(frozen=True)
class Family:
    """How the models of one Hugging Face `model_type` map onto meshloop's."""

    model_type: str
    class_name: str
    """Of its language model in Transformers."""
    read_config: Callable[[HubConfig], Architecture]
    """Takes a config that Transformers has resolved. It may return a subclass with more fields."""
    tensors: Callable[[Any], list[Tensor]]
    write_config: Callable[[Architecture], HubConfig] | None = None
    """Without it, only models that came from this family can be exported to it."""
    block: Callable[[fdl.Config, Any, int], fdl.Config] | None = None
    """Changes the config of the standard block, given the architecture and the block's index."""
    decoder: type[Transformer] = Decoder
    """The class of its models."""
    base_prefix: str = "model."
    """Files saved from the bare model lack this at the start of each name."""
    head_prefixes: tuple[str, ...] = ("lm_head.", "score.")
    """Starts of the names that never have `base_prefix`."""
    buffers: str = r"\.rotary_emb\.inv_freq$"
    """A pattern for tensors that older files hold although they follow from the config."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Starts of names in its files, each with the start that `tensors` has in its place."""
    old_endings: tuple[tuple[str, str], ...] = ()
    """The same for ends of names, which only older files have."""
    copies: tuple[tuple[str, str], ...] = (("lm_head.weight", "embedding"),)
    """Further names under which a file may hold a tied weight of ours."""
    classifier: tuple[Tensor, ...] = (Tensor("score.weight", ("head",)),)
    pooler: tuple[Tensor, ...] = ()
    """Comes before the classifier. Any model's file may have it, or lack it."""
    complete_config: Callable[[HubConfig, Callable[[], Collection[str]]], HubConfig] = (
        lambda config, tensor_names: config
    )
    """Adds to a config.json what only the names of the file's tensors show."""
    written_keys: tuple[str, ...] = ()
    """Keys that Transformers overwrites as it resolves a config, but that stay as written."""
    left_out: Callable[[HubConfig], tuple[str, ...]] = lambda config: ()
    """Starts of the names of parts that are no part of the language model, and are not read."""
    exported_config: Callable[[HubConfig], HubConfig] = lambda config: config
    """From the config that a model came with, that of the model without those parts."""

    def block_config(self, arch: Architecture, index: int) -> fdl.Config:
        standard = block_config(arch, index)
        return self.block(standard, arch, index) if self.block else standard

    def tensor_name(self, in_file: str) -> str:
        """As `tensors` has it."""
        name = in_file
        for theirs, ours in self.renamed:
            if in_file.startswith(theirs):
                name = ours + in_file.removeprefix(theirs)
                break
        for old, new in self.old_endings:
            name = name.removesuffix(old) + new if name.endswith(old) else name
        is_bare = not name.startswith((self.base_prefix, *self.head_prefixes))
        return self.base_prefix * is_bare + name

    def classifier_tensors(self, arch: Architecture) -> list[Tensor]:
        """Those of its classifier, which has no head for tokens."""
        kept = [t for t in self.tensors(arch) if not re.match(_TOKEN_HEAD, t.weights[0])]
        return [*kept, *self.pooler, *self.classifier]

    def name_in_file(self, name: str) -> str:
        for theirs, ours in self.renamed:
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    def config_for(self, arch: Architecture, original: HubConfig) -> HubConfig | None:
        """The config.json for an export, which keeps the other settings of `original`."""
        kept = {key: value for key, value in original.items() if key not in _OF_THE_OLD_FOLDER}
        if self.write_config is None:
            if original.get("model_type") != self.model_type:
                return None
            kept = self.exported_config(kept)
            grown = {"vocab_size": arch.vocab_size, "max_position_embeddings": arch.context}
            return kept | grown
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
