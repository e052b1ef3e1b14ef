"""What a knob such as `train_files` names: paths, globs, TFDS datasets and the built-in text."""

import dataclasses
import functools
import glob
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from ...core import console, files
from ...core.errors import UserError
from ...core.protocols import Assets
from . import readers, tfds
from .cache import content_digest
from .columns import Columns

PYDOC = ("pydoc:train", "pydoc:validation")


@dataclasses.dataclass(frozen=True)
class Part:
    """One file or dataset split."""

    name: str
    rows: Callable[[Columns], Iterator[readers.Row]]
    fingerprint: Callable[[ConfigDict], str]
    """Depends on the content, not on the name."""
    holds_tokens: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """Touches nothing until `parts` is called."""

    knob: str
    files: Any
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tfds_data_dir: str | None = None
    tfds_download: bool | str = False
    assets: Assets | None = dataclasses.field(default=None, compare=False)
    """Where a job keeps the built-in text, which differs between versions of Python."""

    def mixture(self) -> list[tuple[Source, float]]:
        """`files` may map paths to weights; otherwise it is a mixture of one."""
        shares = self.files.items() if isinstance(self.files, dict) else [(self.files, 1.0)]
        mixture = [(dataclasses.replace(self, files=spec), weight) for spec, weight in shares]
        return mixture or [(self, 1.0)]

    def parts(self) -> list[Part]:
        if not self.files:
            raise UserError(f"{self.knob} is not set. Add --fdl.{self.knob}=PATH.")
        specs = [self.files] if isinstance(self.files, str) else self.files
        return [part for spec in specs for part in self._open(spec)]

    def _open(self, spec: str) -> list[Part]:
        if spec in PYDOC:
            text = _pydoc_of(self.assets or Assets())[spec]
            return [
                Part(spec, lambda _: iter([(spec, {"text": text})]), lambda _: files.digest(text))
            ]
        if spec.startswith("tfds:"):
            split = tfds.Split(spec, self.tfds_data_dir, self.tfds_download)
            return [Part(spec, split.rows, split.fingerprint)]
        return [
            Part(
                str(path),
                functools.partial(readers.read_rows, path),
                functools.partial(content_digest, path),
                path.suffix.lower() in readers.TOKEN_SUFFIXES,
            )
            for path in self._expand(spec)
        ]

    def _expand(self, spec: str) -> list[epath.Path]:
        path = files.resolve(spec) if files.is_remote(spec) else epath.Path(spec)
        if path.is_dir():
            raise UserError(
                f"{self.knob}: {spec} is a folder. Name its files, as in '{path}/*.txt'."
            )
        if path.exists():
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
