"""The arrays of a checkpoint, as Orbax stores them, in a folder of any name.

Orbax has each process write a store of its own, and then merges their indexes. It finds them
with a glob, so under a folder such as `project [v2]` it finds none and says nothing. It also
takes a backslash for a slash.
"""

import contextlib
import functools
import logging
import math
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from ..core import files
from . import format

_INDEX, _OF_A_PROCESS = "manifest.ocdbt", "ocdbt.process_*"


@contextlib.contextmanager
def plain_name(folder: epath.Path) -> Iterator[epath.Path]:
    """`folder`, or a link to it if Orbax would misread its name."""
    if files.is_remote(folder) or not set(str(folder)) & set("[*?\\"):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="meshloop-") as scratch:
        os.symlink(folder, f"{scratch}/link")
        yield epath.Path(scratch, "link")


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """The state folder for Orbax to restore from. Format 1 has some that were never merged."""
    state = checkpoint / format.STATE
    if files.is_remote(state) or (state / _INDEX).exists():
        merge(state)
        with plain_name(state) as path:
            yield path
        return
    # Under a name with a backslash, the arrays went to the same name with a slash.
    astray = f"{checkpoint}.unfinished/{format.STATE}.orbax-checkpoint-tmp".replace("\\", "/")
    parts = files.matching(state, _OF_A_PROCESS) or files.matching(
        epath.Path(astray), _OF_A_PROCESS
    )
    if not parts:
        raise format.Damaged(checkpoint, "its arrays are missing")
    with tempfile.TemporaryDirectory(prefix="meshloop-") as scratch:
        for path in {*state.iterdir(), *parts}:
            pathlib.Path(scratch, path.name).symlink_to(path)
        merge(epath.Path(scratch))
        yield epath.Path(scratch)


def merge(state: epath.Path) -> None:
    """Joins the processes' indexes, if Orbax has not."""
    import tensorstore

    if (state / _INDEX).exists():
        return
    context = tensorstore.Context()
    with tensorstore.Transaction(atomic=True) as transaction:
        whole = _open(state, context).with_transaction(transaction)
        for part in files.matching(state, _OF_A_PROCESS):
            _open(part, context).experimental_copy_range_to(whole).result()


def check_opens(state: epath.Path, arrays: Mapping[str, list[Any]]) -> None:
    """Raises unless the index lists every array, and the smallest can be read through it."""
    import tensorstore

    store = _open(state, tensorstore.Context())
    listed = {key.decode() for key in store.list().result()}
    for name in arrays:
        if f"{name}/.zarray" not in listed:
            raise OSError(f"{name} cannot be found in what was written.")
    smallest = min(arrays, key=lambda name: math.prod(arrays[name][0]) or math.inf)
    tensorstore.open({"driver": "zarr"}, kvstore=store / f"{smallest}/").result().read().result()


@functools.cache
def hide_tracebacks() -> None:
    """Orbax raises the error of a failed save to us, but its threads also print it, in hundreds of
    lines. Some do so after the save has ended, so this holds for the rest of the process."""
    show = sys.unraisablehook

    def show_unless_late(report: Any) -> None:
        # TensorStore reports each write that ends after Orbax has given up on it.
        where = report.exc_traceback
        if not (where and where.tb_frame.f_code.co_name == "call_soon_threadsafe"):
            show(report)

    sys.unraisablehook = show_unless_late
    logging.getLogger("absl").addFilter(
        lambda record: record.levelno < logging.ERROR or "/orbax/" not in record.pathname
    )


def _open(folder: epath.Path, context: Any) -> Any:
    import tensorstore

    spec = {"driver": "ocdbt", "base": files.tensorstore_spec(folder)}
    return tensorstore.KvStore.open(spec, context=context).result()
