"""Images, from folders or from datasets."""

from typing import Annotated, Any

import fiddle as fdl

from ..registry import register
from ..trainer.config.knobs import Role
from ..trainer.config.values import Count, Natural
from ..trainer.core.errors import UserError
from ..trainer.data.vision.captions import CaptionPrompts, Captions
from ..trainer.data.vision.folders import FolderImages, FolderSource, class_names
from ..trainer.data.vision.images import Images
from ..trainer.kernels import target
from ..trainer.models.vision import Captioner, Classifier, make_encoder
from ..trainer.tasks.task import Task
from .language_model import WEIGHTS, LlamaBlocks
from .recipe import EvalFiles, Recipe


class ImageRecipe(Recipe):
    """The knobs that experiments on images share."""

    train_files: Annotated[str | list[str] | None, Role.PATH, Role.DATA] = "tfds:mnist@train"
    """Files, folders or datasets to train on."""
    eval_files: EvalFiles = "tfds:mnist@test"
    """Files, folders or datasets to evaluate on; a map gives each set a name."""
    image_shape: Annotated[tuple[Count, Count, Count], WEIGHTS] = (28, 28, 1)
    """Height, width and channels. Image files are resized to it."""
    patch_size: Annotated[Count, WEIGHTS] = 7
    """The side of the squares into which an image is cut."""
    num_heads: Annotated[Count, WEIGHTS] = 4
    """Query heads in each attention layer."""
    model_dim: Annotated[Count, WEIGHTS] = 64
    """The width of the residual stream."""
    max_shift: Natural = 2
    """Training moves each image by up to this many pixels."""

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
        sources = [("train", self.source("train_files")), *self.evaluation_sources("test").items()]
        return [
            fdl.Config(kind, name=name, is_training=not number, source=source, **shared, **more)
            for number, (name, source) in enumerate(sources)
        ]


@register
class MnistViT(ImageRecipe):
    """A small vision transformer that classifies MNIST, or another TFDS dataset of images."""

    num_layers: Annotated[Count, WEIGHTS] = 3
    """The number of blocks."""
    num_classes: Annotated[Count, WEIGHTS] = 10
    """Labels count from 0 to one below this."""

    def task(self) -> fdl.Config:
        model = fdl.Config(Classifier, self.encoder(self.num_layers), self.num_classes)
        return fdl.Config(Task, model=model, learner=self.learner())

    def datasets(self) -> list[fdl.Config]:
        return self.images(Images, num_classes=self.num_classes)


@register
class ImageFolder(ImageRecipe):
    """A small vision transformer that classifies train_files, which has a folder for each class."""

    train_files = None
    eval_files = None
    image_shape = (32, 32, 3)
    patch_size = 4
    num_layers: Annotated[Count, WEIGHTS] = 3
    """The number of blocks."""

    def source(self, knob: str) -> fdl.Config:
        if self.columns or self.row_template:
            raise UserError("columns and row_template have no effect on folders of images.")
        source = super().source(knob)
        fdl.update_callable(source, FolderSource)
        source.classes = self._classes
        return source

    def task(self) -> fdl.Config:
        model = fdl.Config(
            Classifier, self.encoder(self.num_layers), fdl.Config(_count, self._classes)
        )
        return fdl.Config(Task, model=model, learner=self.learner())

    def datasets(self) -> list[fdl.Config]:
        return self.images(FolderImages, num_classes=fdl.Config(_count, self._classes))

    @property
    def _classes(self) -> fdl.Config:
        return fdl.Config(class_names, self.train_files, self.assets)


@register
class DigitCaptioner(ImageRecipe, LlamaBlocks):  # type: ignore[misc]
    """An image encoder feeds the decoder, which writes the name of the digit."""

    encoder_layers: Annotated[Count, WEIGHTS] = 3
    """The number of blocks in the image encoder."""
    image_tokens: Annotated[Count, WEIGHTS] = 2
    """How many of the decoder's inputs stand for the image."""
    caption_prompt: Annotated[str, Role.RUN] = "A "
    """The text between the image and its class's name."""
    class_names: Annotated[list[str], Role.RUN] = (
        "zero one two three four five six seven eight nine".split()  # noqa: SIM905
    )
    """The text to learn for each label."""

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


def _count(classes: list[str]) -> int:
    return len(classes)
