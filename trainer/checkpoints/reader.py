"""Opens a checkpoint, and restores any of its arrays into any sharding."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from ..core import files, trees
from ..core.errors import UserError
from . import format, store

_BYTES_READ_TOGETHER = 2**30
Exchange = Callable[[str, Any], list[Any]]
"""Takes a topic and this process's value; returns the values of all processes."""


class Checkpoint:
    """One saved step, opened for reading."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.manifest = format.read_manifest(path)
        self.step = self.manifest.step
        self._verified: dict[str, object] = {}
        """The size and time of each file that this process has verified."""

    def verify(self, exchange: Exchange, only: Sequence[str] = ()) -> None:
        """Raises `Damaged` in every process if any file differs. They share the reading."""
        expected = self.manifest.checksums
        share = sorted(only or expected)[jax.process_index() :: jax.process_count()]
        self._verified |= {name: self._size_and_time(name) for name in share}
        found = format.checksums(self.path, share)
        faults = [
            f"{name} is {'missing' if found[name] == 'missing' else 'altered'}"
            for name in share
            if found[name] != expected[name]
        ]
        for faults_of_a_process in exchange("verify", faults):
            if faults_of_a_process:
                raise format.Damaged(self.path, faults_of_a_process[0])

    def assets(self) -> dict[str, Any]:
        with self._still_as_verified():
            return files.read_json(self.path / format.ASSETS)

    def holds(self, name: str, array: Any) -> bool:
        return self.manifest.arrays.get(name) == [list(array.shape), str(array.dtype)]

    def restore(self, wanted: Mapping[str, Any], dtype: str | None = None) -> dict[str, jax.Array]:
        """`wanted` maps names to abstract arrays with shardings. Floats are read as `dtype`."""
        import orbax.checkpoint as ocp

        for name, array in wanted.items():
            if not self.holds(name, array):
                shape, stored = self.manifest.arrays.get(name, ("", "nothing"))
                raise UserError(
                    f"The model needs {name} as {array.dtype}{list(array.shape)}, "
                    f"but {self.path} holds {stored}{shape}."
                )
        item = trees.with_float_dtype(dict(wanted), dtype)
        restore_args = ocp.checkpoint_utils.construct_restore_args(item)
        args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
        with (
            self._still_as_verified(),
            store.readable(self.path) as state,
            ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as orbax,
        ):
            return orbax.restore(state, args=args)

    def read_through(self) -> None:
        """Restores every array, a part at a time, and raises `Damaged` if one does not open."""
        device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        parts: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        total = 0
        for name, (shape, dtype) in self.manifest.arrays.items():
            array = jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=device)
            parts[total // _BYTES_READ_TOGETHER][name] = array
            total += array.size * array.dtype.itemsize
        try:
            for part in parts.values():
                self.restore(part)
        except format.Damaged:
            raise
        except Exception as error:  # Orbax raises nothing more specific.
            reason = str(error).partition("\n")[0]
            raise format.Damaged(self.path, f"it does not open ({reason:.200})") from None

    @contextlib.contextmanager
    def _still_as_verified(self) -> Iterator[None]:
        """Files are verified first and read later. A change in between would go unnoticed."""
        try:
            yield
        finally:
            for name, before in self._verified.items():
                if self._size_and_time(name) != before:
                    # Not `Damaged`, after which a caller goes on: only this process knows of it.
                    raise format.StorageError(
                        f"{self.path / name} changed while it was being read. Try again."
                    )

    def _size_and_time(self, name: str) -> tuple[int, int] | None:
        """None for a missing file, and in a bucket."""
        with contextlib.suppress(FileNotFoundError):
            if not files.is_remote(self.path):
                status = os.stat(self.path / name)
                return status.st_size, status.st_mtime_ns
        return None


def locate(path: str) -> tuple[epath.Path, int | None]:
    """The checkpoints folder, and perhaps the step, that a user's path means. It may name a job
    folder, its `checkpoints` or a single step."""
    root = files.resolve(path)
    if os.path.islink(link := os.path.abspath(os.path.expanduser(path))):
        # A step may be a link to a folder of any name.
        named = files.resolve(os.path.dirname(link)) / os.path.basename(link)
        root = root if format.step_of(named) is None else named
    if format.step_of(root) is not None:
        return root.parent, format.step_of(root)
    return (root / "checkpoints" if (root / "checkpoints").is_dir() else root), None
