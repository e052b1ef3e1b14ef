"""Images through the decoder's own blocks: an encoder, a classifier and a captioner."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..core.errors import UserError
from ..core.protocols import Batch, Metrics
from ..layers import Context, Linear, weight
from ..layers.dropout import fold
from .config import Architecture, DecoderConfig
from .decoder import Decoder
from .transformer import InputEmbeddings

_ENCODER_KEYS = 2**20  # Folded into the row keys, to keep them apart from the decoder's layers'.
ImageShape = tuple[int, int, int]


class ImageEncoder(nn.Module):
    """From pixels, [batch, height, width, channels] from 0 to 255, to a vector for each patch."""

    config: DecoderConfig
    image_shape: ImageShape
    patch_size: int

    @nn.compact
    def __call__(self, images: jax.Array, row_keys: jax.Array | None = None) -> jax.Array:
        config, arch, size = self.config, self.config.architecture, self.patch_size
        if images.shape[1:] != self.image_shape:
            raise UserError(
                f"image_shape is {self.image_shape}, but the data has {images.shape[1:]}."
            )
        batch, height, width, _ = images.shape
        x = (images / 127.5 - 1).reshape(batch, height // size, size, width // size, -1)
        x = x.swapaxes(2, 3).reshape(batch, arch.context, -1)
        x = Linear(arch.model_dim, ("pixels", "embed"), True, dtype=config.dtype, name="patches")(x)
        x += weight(self, "positions", x.shape[1:], (None, "embed"), 0.2)
        for index, (name, block) in enumerate(zip(config.block_names, config.blocks, strict=True)):
            context = Context(row_keys=row_keys, options=config.layer_options).for_layer(index)
            with context.active():
                x = block.copy(name=name)(x, context)
        return config.norm.copy(name="final_norm")(x)

    @nn.nowrap
    def blank(self) -> np.ndarray:
        return np.zeros((1, *self.image_shape), np.uint8)


def make_encoder(
    image_shape: ImageShape, patch_size: int, dtype: str, dropout: float = 0.0, **sizes: int
) -> ImageEncoder:
    if any(side % patch_size for side in image_shape[:2]):
        raise UserError(
            f"patch_size ({patch_size}) must divide the image's sides, {image_shape[:2]}."
        )
    patches = math.prod(image_shape[:2]) // patch_size**2
    arch = Architecture(vocab_size=0, context=patches, causal=False, **sizes)  # type: ignore[arg-type]
    config = DecoderConfig(architecture=arch, dtype=dtype, dropout=dropout, init_std=0.05)
    return ImageEncoder(config, image_shape, patch_size)


class Classifier(nn.Module):
    """Batches hold `image`, `label` and `weights`."""

    encoder: ImageEncoder
    num_classes: int

    @nn.compact
    def compute_predictions(self, batch: Batch) -> jax.Array:
        features = self.encoder(batch["image"], batch.get("row_keys")).mean(1)
        return Linear(self.num_classes, ("embed", "classes"), use_bias=True, name="head")(features)

    def compute_loss(self, logits: jax.Array, batch: Batch) -> tuple[Metrics, Batch]:
        labels, weights = batch["label"], batch["weights"]
        losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, self.num_classes)).sum(-1)
        predictions = logits.argmax(-1)
        metrics = {
            "loss": ((losses * weights).sum(), weights.sum()),
            "accuracy": (((predictions == labels) * weights).sum(), weights.sum()),
        }
        return metrics, {"prediction": predictions, "loss": losses}

    def predict(self, batch: Batch) -> Batch:
        logits = self.compute_predictions(batch)
        return {"prediction": logits.argmax(-1), "probabilities": jax.nn.softmax(logits)}

    def embed(self, batch: Batch) -> Batch:
        return {"embedding": self.encoder(batch["image"]).mean(1)}

    @nn.nowrap
    def example_batch(self) -> Batch:
        return {"image": self.encoder.blank(), "label": np.zeros(1, int), "weights": np.ones(1)}


class Captioner(Decoder):
    """A decoder whose first `image_tokens` inputs are an `image`, whatever tokens stand there."""

    encoder: ImageEncoder
    image_tokens: int

    def setup(self) -> None:
        super().setup()
        width = self.config.architecture.model_dim
        self.projection = Linear(width, ("features", "embed"), dtype=self.config.dtype)

    @property
    def image_shape(self) -> ImageShape:
        return self.encoder.image_shape

    def embed_images(self, images: jax.Array, row_keys: jax.Array | None = None) -> jax.Array:
        """[batch, image_tokens, width], each the mean of as many consecutive patches."""
        patches = self.encoder(images, fold(row_keys, _ENCODER_KEYS))
        if patches.shape[1] % self.image_tokens:
            raise UserError(
                f"image_tokens ({self.image_tokens}) must divide the {patches.shape[1]} patches."
            )
        groups = patches.reshape(len(images), self.image_tokens, -1, patches.shape[-1])
        return self.projection(groups.mean(2)).astype(jnp.float32)

    def _input_embeddings(self, batch: Batch) -> InputEmbeddings:
        length = batch["inputs"].shape[1]
        room = ((0, 0), (0, length - self.image_tokens), (0, 0))
        vectors = jnp.pad(self.embed_images(batch["image"], batch.get("row_keys")), room)
        return InputEmbeddings(vectors, (jnp.arange(length) < self.image_tokens)[None])

    @nn.nowrap
    def example_batch(self) -> Batch:
        tokens = np.zeros((1, self.image_tokens + 1), np.int32)
        text = {"inputs": tokens, "targets": tokens, "weights": np.ones(tokens.shape, np.float32)}
        return text | {"image": self.encoder.blank()}
