"""Images with the name of their class as text to learn, and as prompts."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from ...core import files
from ...core.protocols import Batch
from ..io.columns import Row
from ..text.prompts import PromptSet
from ..text.tokenizers import Tokenizer
from .images import Images


@dataclasses.dataclass(kw_only=True)
class Captions(Images):
    """Each row is the image's places, then `prompt`, then the name of its class, with the loss."""

    tokenizer: Tokenizer
    prompt: str
    class_names: Sequence[str]
    image_tokens: int

    def _batch(self, images: np.ndarray, labels: np.ndarray) -> Batch:
        encode = self.tokenizer.encode
        lead = [0] * self.image_tokens + [*self.tokenizer.prefix, *encode(self.prompt)]
        names = [[*encode(name), *self.tokenizer.eos_ids[:1]] for name in self.class_names]
        tokens = np.zeros((len(names), len(lead) + max(map(len, names))), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        for label, name in enumerate(names):
            tokens[label, : len(lead) + len(name)] = lead + name
            weights[label, len(lead) : len(lead) + len(name)] = 1
        text = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights[:, 1:]}
        return {"image": images} | {name: table[labels] for name, table in text.items()}


@dataclasses.dataclass(kw_only=True)
class CaptionPrompts(PromptSet):
    """The rows of `source` or, if that names no file, the images of `captions`."""

    captions: Captions

    def prepare(self, runtime: ConfigDict, settings: Iterable[str]) -> str:
        if self.source.files:
            return super().prepare(runtime, settings)
        content = self.captions.prepare(runtime)
        self.count = len(self.captions.labels)
        return files.digest(content, self.captions.prompt, self.captions.class_names)

    def rows(self) -> Iterator[Row]:
        if self.source.files:
            yield from super().rows()
            return
        data = self.captions
        for number, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
            row = {"prompt": data.prompt, "image": image, "reference": data.class_names[label]}
            yield f"image {number}", row
