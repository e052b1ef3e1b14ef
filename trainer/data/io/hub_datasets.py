"""Datasets from the Hugging Face hub, or from a folder in its layout: `hf:NAME[:CONFIG]@SPLIT`."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from ...core import files, imports
from ...core.errors import UserError
from .arrow import arrow_rows
from .cache import content_digest
from .columns import Columns, Row
from .parts import Part
from .text_files import Reading


def open_split(spec: str) -> Part:
    dataset, reading = _load(spec), Reading()

    def rows(columns: Columns) -> Iterator[Row]:
        batches = dataset.with_format("arrow").iter(256)
        return arrow_rows(spec, dataset.column_names, batches, len(dataset), columns, reading)

    def fingerprint(runtime: ConfigDict) -> str:
        paths = [files.resolve(file["filename"]) for file in dataset.cache_files]
        return files.digest([content_digest(path, runtime) for path in paths], str(dataset.split))

    return Part(spec, rows, fingerprint, size=lambda: dataset.data.nbytes, reading=reading)


def _load(spec: str) -> Any:
    source, _, split = spec.removeprefix("hf:").partition("@")
    name, _, config = source.partition(":")
    if not split:
        raise UserError(f"{spec} names no split. Write it as hf:{source}@train.")
    try:
        with imports.without("torch"):
            import datasets
    except ImportError:
        raise UserError(
            f"{spec} needs meshloop's 'datasets' extra: pip install '.[datasets]'."
        ) from None
    try:
        return datasets.load_dataset(name, config or None, split=split)
    except Exception as error:  # It raises its HTTP library's errors as well as its own.
        reason = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"Cannot load {spec}: {reason:.400}") from None
