"""Images from TensorFlow Datasets."""

from typing import Annotated, Any

import fiddle as fdl

from ..registry import register
from ..trainer.config.knobs import Files, Role
from ..trainer.config.values import Count, Natural
from ..trainer.data.vision.captions import CaptionPrompts, Captions
from ..trainer.data.vision.images import Images
from ..trainer.kernels import target
from ..trainer.models.vision import Captioner, Classifier, make_encoder
from ..trainer.tasks.task import Task
from .language_model import WEIGHTS, LlamaBlocks
from .recipe import Recipe


class ImageRecipe(Recipe):
    """The knobs that experiments on images share."""

    train_files: Annotated[str | list[str] | None, Role.PATH, Role.DATA] = "tfds:mnist@train"
    eval_files: Files = "tfds:mnist@test"
    image_shape: Annotated[tuple[Count, Count, Count], WEIGHTS] = (28, 28, 1)
    patch_size: Annotated[Count, WEIGHTS] = 7
    num_heads: Annotated[Count, WEIGHTS] = 4
    model_dim: Annotated[Count, WEIGHTS] = 64
    max_shift: Natural = 2

    batch_size = 64
    num_train_steps = 1500
    optimizer = "muon"
    learning_rate = 6e-3
    schedule = "wsd"
    warmup_steps = 20
    final_lr_fraction = 0.0
    save_interval_steps = 500

    def encoder(self, num_layers: int) -> fdl.Config:
        dtype = fdl.Config(target.resolve_dtype, self.dtype)
        sizes = {"num_layers": num_layers, "num_heads": self.num_heads, "model_dim": self.model_dim}
        return fdl.Config(
            make_encoder, self.image_shape, self.patch_size, dtype, self.dropout, **sizes
        )

    def images(self, kind: type[Images], **more: Any) -> list[fdl.Config]:
        shared = {
            name: getattr(self, name) for name in ("batch_size", "image_shape", "seed", "max_shift")
        }
        return [
            fdl.Config(
                kind,
                name=name,
                is_training=name == "train",
                source=self.source(knob),
                **shared,
                **more,
            )
            for name, knob in (("train", "train_files"), ("test", "eval_files"))
            if name == "train" or self.eval_files
        ]


@register
class MnistViT(ImageRecipe):
    """A small vision transformer that classifies MNIST, or another TFDS dataset of images."""

    num_layers: Annotated[Count, WEIGHTS] = 3
    num_classes: Annotated[Count, WEIGHTS] = 10

    def task(self) -> fdl.Config:
        model = fdl.Config(Classifier, self.encoder(self.num_layers), self.num_classes)
        return fdl.Config(Task, model=model, learner=self.learner())

    def datasets(self) -> list[fdl.Config]:
        return self.images(Images, num_classes=self.num_classes)


@register
class DigitCaptioner(ImageRecipe, LlamaBlocks):  # type: ignore[misc]
    """An image encoder feeds the decoder, which writes the name of the digit."""

    encoder_layers: Annotated[Count, WEIGHTS] = 3
    image_tokens: Annotated[Count, WEIGHTS] = 2
    caption_prompt: Annotated[str, Role.RUN] = "A "
    class_names: Annotated[list[str], Role.RUN] = (
        "zero one two three four five six seven eight nine".split()  # noqa: SIM905
    )

    seq_len = 32
    num_layers = 1
    mlp_dim = 128
    max_new_tokens = 8

    def task(self) -> fdl.Config:
        task = super().task()
        encoder = self.encoder(self.encoder_layers)
        task.model = fdl.Config(Captioner, task.model.config, encoder, self.image_tokens)
        return task

    def datasets(self) -> list[fdl.Config]:
        return self.images(
            Captions,
            num_classes=len(self.class_names),
            class_names=self.class_names,
            tokenizer=self.tokenizer_config(),
            prompt=self.caption_prompt,
            image_tokens=self.image_tokens,
        )

    def decoder_datasets(self) -> list[fdl.Config]:
        source, captions = self.source("decode_files"), self.datasets()[-1]
        return [fdl.Config(CaptionPrompts, name="test", source=source, captions=captions)]
