"""TensorFlow Datasets without TensorFlow: `tfds:NAME@SPLIT`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ...core import files
from ...core.errors import UserError
from . import mnist
from .cache import content_digest
from .columns import Columns, Row


class Split:
    """One split of a prepared TFDS dataset."""

    def __init__(self, spec: str, data_dir: str | None, download: bool | str) -> None:
        self._spec = spec
        name, _, self._split = spec.removeprefix("tfds:").partition("@")
        if not self._split:
            raise UserError(f"{spec} names no split. Write it as tfds:{name}@train.")
        self._builder = _builder(name, data_dir, download)
        try:
            self._shards = self._builder.info.splits[self._split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            splits = ", ".join(self._builder.info.splits)
            raise UserError(f"{spec}: {error} The splits are: {splits}.") from None

    def fingerprint(self, runtime: ConfigDict) -> str:
        paths = [files.resolve(shard.filename) for shard in self._shards]
        slices = [(shard.skip, shard.take) for shard in self._shards]
        return files.digest([content_digest(path, runtime) for path in paths], slices)

    def rows(self, columns: Columns) -> Iterator[Row]:
        return columns.numbered(self._spec, map(_plain, self._examples()))

    def _examples(self) -> Iterator[Any]:
        """The token cache needs only one pass in order, which every file format allows. TFDS's
        own data source refuses TFRecord and ignores the slices of a Parquet split."""
        info = self._builder.info
        file_format = info.file_format.value if info.file_format else "tfrecord"
        for shard in self._shards:
            stop = None if shard.take < 0 else shard.skip + shard.take
            for record in itertools.islice(_records(file_format, shard.filename), shard.skip, stop):
                yield info.features.deserialize_example_np(record)


def _records(file_format: str, path: str) -> Iterator[bytes]:
    if file_format == "tfrecord":
        from grain.experimental import TFRecordIterDataset

        yield from TFRecordIterDataset(path)
    elif file_format == "array_record":
        from array_record.python.array_record_module import ArrayRecordReader

        with contextlib.closing(ArrayRecordReader(path)) as reader:
            yield from (reader.read() for _ in range(reader.num_records()))
    elif file_format == "parquet":
        import pyarrow.parquet

        with files.resolve(path).open("rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256):
                yield from batch.column(0).to_pylist()
    else:
        raise UserError(f"{path} is in {file_format}. Prepare it as array_record or parquet.")


def _builder(name: str, data_dir: str | None, download: bool | str) -> Any:
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise UserError(
            "Reading TFDS needs meshloop's 'tfds' extra: pip install '.[tfds]'."
        ) from None
    from tensorflow_datasets.core import read_only_builder, registered, visibility

    # The community index lives on the network.
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    data_dir = (
        data_dir or os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")
    )
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except registered.DatasetNotFoundError, ValueError:
        if name == "mnist" and download:
            return mnist.prepare(data_dir, mnist.DOWNLOAD if download is True else download)
        if download is not True:
            raise UserError(
                f"The TFDS dataset '{name}' is not prepared in {data_dir}. Point --tfds_data_dir "
                "at it, or download it with --fdl.tfds_download=true."
            ) from None
    try:
        builder = tfds.builder(name, data_dir=data_dir, file_format="array_record", try_gcs=False)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except (registered.DatasetNotFoundError, ImportError) as error:
        raise UserError(f"TFDS cannot prepare '{name}': {str(error).splitlines()[0]}") from None
    return builder


def _plain(value: Any) -> Any:
    """As a JSON row would hold it. TFDS stores a sequence of objects as an object of sequences."""
    if isinstance(value, dict):
        fields = {name: _plain(item) for name, item in value.items()}
        if "role" in fields and all(isinstance(item, list) for item in fields.values()):
            return [
                dict(zip(fields, items, strict=True))
                for items in zip(*fields.values(), strict=True)
            ]
        return fields
    if isinstance(value, np.generic | np.ndarray) and (value.ndim == 0 or value.dtype.kind in "OS"):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
