"""Labelled images, decoded once into the cache."""

import dataclasses
import io
import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ...config.runtime import cache_folder
from ...core import console, files
from ...core.arithmetic import cdiv
from ...core.errors import UserError
from ...core.protocols import Batch, Dataset, Record
from ..io.cache import built_once, mapped
from ..io.sources import Source
from ..order import RowOrder


def read_image(value: Any, shape: Sequence[int]) -> np.ndarray:
    """uint8 pixels of `shape`, from an image file or its path, or from pixels of that shape."""
    if isinstance(value, dict):  # As the datasets library stores it.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike | bytes):
        from PIL import Image, ImageOps

        name = "" if isinstance(value, bytes) else f" {value}"
        try:
            content = value if isinstance(value, bytes) else files.resolve(value).read_bytes()
            with Image.open(io.BytesIO(content)) as image:
                upright = ImageOps.exif_transpose(image).convert("L" if shape[2] == 1 else "RGB")
                value = upright.resize((shape[1], shape[0]))
        except (OSError, Image.DecompressionBombError) as error:
            reason = (
                "it is in no known format"
                if isinstance(error, Image.UnidentifiedImageError)
                else error
            )
            raise UserError(f"Cannot read the image{name}: {reason}") from None
    try:
        pixels = np.atleast_3d(np.asarray(value))
    except ValueError:
        pixels = np.zeros(())
    if (
        pixels.shape != tuple(shape)
        or pixels.dtype.kind not in "iu"
        or (pixels.astype(int) >> 8).any()
    ):
        raise UserError(
            f"An image must be a file, or integers from 0 to 255 in the shape {list(shape)}, "
            f"not {pixels.dtype}{list(pixels.shape)}."
        )
    return pixels.astype(np.uint8)


@dataclasses.dataclass(kw_only=True)
class Images(Dataset):
    """Rows of `image` and `label`. Training moves each image by up to `max_shift` pixels."""

    source: Source
    image_shape: tuple[int, int, int]
    num_classes: int
    seed: int = 0
    max_shift: int = 0

    def check(self) -> None:
        self.source.parts()

    def prepare(self, runtime: ConfigDict) -> str:
        parts = self.source.parts()
        content = files.digest(
            [part.fingerprint(runtime) for part in parts],
            self.source.columns,
            *self.source.reading_rules,
        )

        def decode(folder: pathlib.Path) -> None:
            columns, labels = self.source.columns_for([("image", "label")]), []
            with (
                (folder / "images.bin").open("wb") as file,
                console.Progress(f"decoding {self.source.knob}", None, "image") as progress,
            ):
                for where, row in itertools.chain.from_iterable(p.rows(columns) for p in parts):
                    if not str(row["label"]).isdecimal() or int(row["label"]) >= self.num_classes:
                        raise UserError(
                            f"{where}: the label {row['label']!r} is not one of the "
                            f"{self.num_classes} classes (num_classes), counted from 0."
                        )
                    try:
                        file.write(read_image(row["image"], self.image_shape).tobytes())
                    except UserError as error:
                        raise UserError(f"{where}: {error}") from None
                    labels.append(int(row["label"]))
                    progress.advance()
            if not labels:
                raise UserError(f"{self.source.knob}: {parts[0].name} has no images.")
            (folder / "labels.json").write_text(json.dumps(labels))

        key = files.digest(content, self.image_shape, self.num_classes)
        folder = built_once(cache_folder(runtime, "images") / key, decode)
        self.images = mapped(folder / "images.bin", np.uint8).reshape(-1, *self.image_shape)
        self.labels = np.array(json.loads((folder / "labels.json").read_text()), np.int32)
        return content

    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        batches = RowOrder(self, [(range(len(self.labels)), 1)], self.seed, {}).batches(start, rows)
        for first, (numbers, _) in zip(itertools.count(start, self.batch_size), batches):
            images = self.images[numbers]
            if self.is_training and self.max_shift:
                images = self._shifted(images, range(first + rows.start, first + rows.stop))
            yield self._batch(images, self.labels[numbers])

    def blank_row(self) -> Batch:
        return self._batch(np.zeros((1, *self.image_shape), np.uint8), np.zeros(1, np.int32))

    def rows_per_epoch(self) -> int:
        return len(self.labels)

    def num_batches(self) -> int | None:
        return None if self.is_training else cdiv(len(self.labels), self.batch_size)

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        rows = (
            {name: column[row].tolist() for name, column in output.items() if column.ndim == 1}
            for output in outputs
            for row in range(self.batch_size)
        )
        return {}, list(self.records(0, itertools.islice(rows, len(self.labels))))

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        for number, row in enumerate(rows, first_example):
            yield {"id": number, "label": int(self.labels[number]), **row}

    def pictures(self, records: list[Record]) -> dict[str, Any]:
        """The first images side by side: green where the prediction is right, red where wrong."""
        tints = {True: (0.5, 1, 0.5), False: (1, 0.3, 0.3), None: (1, 1, 1)}
        strip = [
            self.images[row["id"]]
            * tints[row["prediction"] == row["label"] if "prediction" in row else None]
            for row in records
        ]
        return {"samples": np.concatenate(strip, axis=1).astype(np.uint8)}

    def _batch(self, images: np.ndarray, labels: np.ndarray) -> Batch:
        return {"image": images, "label": labels, "weights": np.ones(len(labels), np.float32)}

    def _shifted(self, images: np.ndarray, places: range) -> np.ndarray:
        most, (height, width, _) = self.max_shift, self.image_shape
        padded = np.pad(images, ((0, 0), (most, most), (most, most), (0, 0)))
        for row, place in enumerate(places):
            down, right = np.random.default_rng([self.seed, place]).integers(2 * most + 1, size=2)
            images[row] = padded[row, down : down + height, right : right + width]
        return images
