"""What a knob such as `train_files` names: files, folders, datasets and the built-in text."""

import dataclasses
import glob
import os
import platform
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from ...core import console, files
from ...core.errors import UserError
from ...core.protocols import Assets
from . import held_out, hub_datasets, readers, tfds
from .columns import Columns
from .parts import Part, Sample
from .text_files import suffix_of

PYDOC = ("pydoc:train", "pydoc:validation")
_NO_DATA = re.compile(r"(readme|licen[cs]e)\b.*|(dataset_infos?|dataset_dict|state)\.json", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """The data that one knob names. No file is opened until `parts` is called."""

    knob: str
    files: Any
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    row_template: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tfds_data_dir: str | None = None
    tfds_download: bool | str = False
    assets: Assets | None = dataclasses.field(default=None, compare=False)
    """Where a job keeps the built-in text, which differs between versions of Python."""
    eval_fraction: float | None = None
    is_held_out: bool = False
    """With an `eval_fraction`, which side of the split this is."""
    whole: Any = None
    """In one component of a mixture, the files of all the components."""
    sample: Sample | None = None

    def columns_for(self, shapes: Any, optional: Any = (), **options: Any) -> Columns:
        return Columns(shapes, optional, self.columns, template=self.row_template, **options)

    @property
    def reading_rules(self) -> list[Any]:
        """For digests. It is empty without a template, so that older checkpoints' still match."""
        return [self.row_template] if self.row_template else []

    def mixture(self) -> list[tuple[Source, float]]:
        """`files` may map paths to weights; otherwise it is a mixture of one."""
        shares = self.files.items() if isinstance(self.files, dict) else [(self.files, 1.0)]
        mixture = [
            (dataclasses.replace(self, files=spec, whole=self.files), weight)
            for spec, weight in shares
        ]
        return mixture or [(self, 1.0)]

    def parts(self) -> list[Part]:
        if not self.files:
            raise UserError(f"{self.knob} is not set. Add --fdl.{self.knob}=PATH.")
        parts = self._all_of(self.files)
        if not self.eval_fraction:
            return parts
        whole = self._all_of(self.whole) if isinstance(self.whole, dict) else parts
        return list(map(held_out.splitter(whole, self.eval_fraction, self.is_held_out), parts))

    def _all_of(self, named: Any) -> list[Part]:
        parts = [
            part
            for spec in ([named] if isinstance(named, str) else named)
            for part in self._open(spec)
        ]
        return self.sample.of(parts) if self.sample else parts

    def _open(self, spec: str) -> list[Part]:
        if spec in PYDOC:
            text = _pydoc_of(self.assets or Assets())[spec]
            return [
                Part(spec, lambda _: iter([(spec, {"text": text})]), lambda _: files.digest(text))
            ]
        if spec.startswith("tfds:"):
            split = tfds.Split(spec, self.tfds_data_dir, self.tfds_download)
            return [Part(spec, split.rows, split.fingerprint)]
        if spec.startswith("hf:"):
            return [hub_datasets.open_split(spec)]
        return list(map(Part.of_file, self._expand(spec)))

    def _in_folder(self, folder: epath.Path) -> list[epath.Path]:
        """Its data files, at any depth."""
        found = {str(path.relative_to(folder)): path for path in files.under(folder)}
        found = {name: path for name, path in found.items() if not _NO_DATA.fullmatch(path.name)}
        data = {name: path for name, path in found.items() if suffix_of(path) in readers.SUFFIXES}
        splits = {split: name for name in data for split in _SPLIT.findall(name.lower())}
        other = next((name for split, name in splits.items() if split != "train"), None)
        if "train" in splits and other:
            raise UserError(
                f"{self.knob}: {folder} holds several splits, such as {splits['train']} and "
                f"{other}. Name the files of one, as in '{folder}/*train*'."
            )
        if data and (others := sorted(found.keys() - data.keys())):
            console.say_once(
                f"{self.knob}: skipping {len(others):,} files of no known format in {folder}, such "
                f"as {others[0]}."
            )
        return list(data.values())

    def _expand(self, spec: str) -> list[epath.Path]:
        path = files.resolve(spec) if files.is_remote(spec) else epath.Path(spec)
        if path.is_dir():
            paths = self._in_folder(path)
        elif path.exists():
            paths = [path]
        elif files.is_remote(spec):
            paths = files.matching(path.parent, path.name) or list(path.parent.glob(path.name))
        else:
            # A folder that exists is meant as it is spelt, even `data [v2]`.
            root = next(str(folder) for folder in path.parents if os.path.isdir(folder))
            pattern = os.path.join(glob.escape(root), path.relative_to(root))
            found = glob.glob(pattern, recursive=True)
            paths = [epath.Path(name) for name in found if os.path.isfile(name)]
        if not paths:
            raise UserError(f"{self.knob}: no file matches {spec}.")
        if not any(path.stat().length for path in paths):
            raise UserError(f"{self.knob}: {spec} is empty.")
        return sorted(paths, key=str)


def _pydoc_of(assets: Assets) -> dict[str, str]:
    def read() -> dict[str, str]:
        if assets.is_restored:
            console.say(
                "This job's checkpoint does not hold the pydoc: text, so that of Python "
                f"{platform.python_version()} is used. It may differ from what the job saw."
            )
        return {name: pydoc_text(held_out=name == PYDOC[1]) for name in PYDOC}

    return assets.remember("pydoc", read)


def pydoc_text(held_out: bool) -> str:
    """Python's own language reference. Its topics quote each other, so repeated paragraphs are
    dropped before every tenth passage is held out."""
    from pydoc_data.topics import topics

    paragraphs = list(
        dict.fromkeys("\n\n".join(topics[name] for name in sorted(topics)).split("\n\n"))
    )
    return "\n\n".join(p for n, p in enumerate(paragraphs) if (n // 20 % 10 == 9) == held_out)
