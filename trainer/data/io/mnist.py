"""Prepares MNIST as the TFDS dataset `mnist`. TFDS's own builder needs TensorFlow for that."""

import contextlib
import gzip
import io
import pathlib
import urllib.request
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core import console
from ...core.errors import UserError

DOWNLOAD = "https://storage.googleapis.com/cvdf-datasets/mnist"
Digits = tuple[np.ndarray, np.ndarray]


def prepare(data_dir: str, source: str = DOWNLOAD) -> Any:
    """`source` is a folder or a URL with the published files. Given only the test files, it keeps
    their last fifth for testing."""
    import tensorflow_datasets as tfds
    from PIL import Image

    test = _read(source, "t10k")
    if "://" in source or any(pathlib.Path(source).glob("train-*")):
        splits = {"train": _read(source, "train"), "test": test}
    else:
        cut = len(test[0]) * 4 // 5
        splits = {"train": (test[0][:cut], test[1][:cut]), "test": (test[0][cut:], test[1][cut:])}

    def examples(images: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(png := io.BytesIO(), "PNG")
            yield number, {"image": io.BytesIO(png.getvalue()), "label": int(label)}

    with tfds.core.registered.skip_registration():

        class Mnist(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("3.0.1")

            def _info(self) -> Any:
                image, label = tfds.features.Image(shape=(28, 28, 1)), tfds.features.ClassLabel
                features = {"image": image, "label": label(num_classes=10)}
                return tfds.core.DatasetInfo(
                    builder=self,
                    description="Handwritten digits, by LeCun, Cortes and Burges.",
                    features=tfds.features.FeaturesDict(features),
                )

            def _split_generators(self, downloads: Any) -> Any:
                return {name: examples(*digits) for name, digits in splits.items()}

            def _generate_examples(self) -> Any:
                """The splits have generators of their own."""

    tfds.disable_progress_bar()
    builder = Mnist(data_dir=data_dir, file_format="array_record")
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    sizes = " and ".join(f"{s.num_examples:,} in {name}" for name, s in builder.info.splits.items())
    console.say(f"mnist has {sizes}, in {builder.data_dir}")
    return builder


def _read(source: str, part: str) -> Digits:
    def numbers(name: str, header: int) -> np.ndarray:
        where = f"{source}/{name}.gz"
        try:
            with (
                urllib.request.urlopen(where, timeout=60)
                if "://" in where
                else open(where, "rb") as file
            ):
                return np.frombuffer(gzip.decompress(file.read()), np.uint8, offset=header)
        except (OSError, EOFError, ValueError) as error:
            raise UserError(f"Cannot read {where}: {error}") from None

    pixels = numbers(f"{part}-images-idx3-ubyte", 16)
    labels = numbers(f"{part}-labels-idx1-ubyte", 8)
    if len(pixels) != len(labels) * 28 * 28 or labels.max(initial=0) > 9:
        raise UserError(f"The {part} files in {source} are not MNIST's.")
    return pixels.reshape(-1, 28, 28), labels
