import json
import pathlib
import sys

import pytest
from tensorboardX.record_writer import RecordWriter
from text_support import batches, dataset, segments

from meshloop import UserError

tfds = pytest.importorskip("tensorflow_datasets")
TEXTS = [f"text number {n} é" for n in range(20)]


class Notes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()})
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from ((n, {"text": text}) for n, text in enumerate(TEXTS))


def prepare(file_format):
    builder = Notes(data_dir=file_format, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder


def read(spec, folder, **source):
    found = segments(batches(dataset(spec, source={"tfds_data_dir": folder, **source})))
    return sorted(bytes(inputs[:1] + targets).decode() for inputs, targets in found)


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_splits_and_slices_read_without_tensorflow(file_format):
    prepare(file_format)
    assert read("tfds:notes@train", file_format) == sorted(TEXTS)
    first = read("tfds:notes@train[:25%]", file_format)
    rest = read("tfds:notes@train[25%:]", file_format)
    assert len(first) == 5 and sorted(first + rest) == sorted(TEXTS)
    assert "tensorflow" not in sys.modules
    with pytest.raises(UserError, match="The splits are: train"):
        read("tfds:notes@test", file_format)


def test_a_tfrecord_dataset_gives_the_same_examples():
    builder = prepare("array_record")
    expected = read("tfds:notes@train[3:11]", "array_record")
    folder = pathlib.Path(builder.data_dir)
    serialized = builder.as_data_source(
        "train", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
    )
    writer = RecordWriter(str(folder / "notes-train.tfrecord-00000-of-00001"))
    for record in serialized:
        writer.write(record)
    writer.close()
    next(folder.glob("*.array_record*")).unlink()
    info = json.loads((folder / "dataset_info.json").read_text()) | {"fileFormat": "tfrecord"}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert read("tfds:notes@train[3:11]", "array_record") == expected


def test_a_dataset_is_prepared_only_on_request():
    with pytest.raises(UserError, match="not prepared in empty"):
        read("tfds:notes@train", "empty")
    assert read("tfds:notes@train", "empty", tfds_download=True) == sorted(TEXTS)
