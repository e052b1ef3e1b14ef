"""Images that lie in a folder for each class."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ...core import console, files
from ...core.errors import UserError
from ...core.protocols import Assets, Record
from ..io.cache import content_digest
from ..io.columns import Row
from ..io.parts import Part
from ..io.sources import Source
from .images import Images

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


def class_names(folders: str | Sequence[str] | None, assets: Assets) -> list[str]:
    """The training folders' classes. Checkpoints keep them, so a label always means the same."""

    def read() -> list[str]:
        if not folders:
            raise UserError("train_files is not set. Add --fdl.train_files=FOLDER.")
        specs = [folders] if isinstance(folders, str) else folders
        names = sorted({name for spec in specs for name in _images_by_class("train_files", spec)})
        if len(names) < 2:
            raise UserError(
                f"train_files needs a folder for each of two or more classes, not {names}."
            )
        return names

    return assets.remember("classes", read)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FolderSource(Source):
    """Each folder is one part, whose rows have an image file's bytes and its label."""

    classes: Sequence[str]

    def _open(self, spec: str) -> list[Part]:
        found = _images_by_class(self.knob, spec)
        for name in found.keys() - set(self.classes):
            raise UserError(
                f"{self.knob}: the model has no class '{name}'; it has {self.classes[:20]}."
            )
        pairs = [(path, self.classes.index(name)) for name in found for path in found[name]]

        def rows(_: Any) -> Iterator[Row]:
            return ((str(path), {"image": path.read_bytes(), "label": n}) for path, n in pairs)

        def fingerprint(runtime: Any) -> str:
            return files.digest([(content_digest(path, runtime), label) for path, label in pairs])

        return [Part(spec, rows, fingerprint)]


@dataclasses.dataclass(kw_only=True)
class FolderImages(Images):
    """Its records name each image's file and class."""

    source: FolderSource

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        names = self.source.classes
        for record in super().records(first_example, rows):
            record |= {"file": self._files[record["id"]], "class": names[record["label"]]}
            if "prediction" in record:
                record["predicted_class"] = names[int(record["prediction"])]
            yield record

    @functools.cached_property
    def _files(self) -> list[str]:
        columns = self.source.columns_for([("image", "label")])
        return [where for part in self.source.parts() for where, _ in part.rows(columns)]


def _images_by_class(knob: str, spec: str) -> dict[str, list[epath.Path]]:
    root = files.resolve(spec)
    if not root.is_dir():
        raise UserError(f"{knob}: {spec} is not a folder.")
    found = {
        path.name: list(files.under(path))
        for path in files.matching(root, "[!.]*")
        if path.is_dir()
    }
    if "train" in found and found.keys() & {"test", "val", "valid", "validation"}:
        raise UserError(
            f"{knob}: {spec} holds splits, not classes. Name one, as in {root / 'train'}."
        )
    images = {
        name: [p for p in paths if p.suffix.lower() in _SUFFIXES] for name, paths in found.items()
    }
    if not any(images.values()):
        raise UserError(f"{knob}: {spec} has no folder with images in it.")
    if others := sum(map(len, found.values())) - sum(map(len, images.values())):
        console.say_once(f"{knob}: skipping {others:,} files in {spec} that are not images.")
    return {name: paths for name, paths in images.items() if paths}
