"""The trainer's side of checkpoints: saving in the background, pruning, and moving aside."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from ..core import files
from . import format, store
from .reader import Exchange
from .retention import Retention

_UNFINISHED = ".unfinished"


class Checkpointer:
    """Every process calls `save` and writes its own shards; the first one commits and prunes."""

    def __init__(
        self,
        root: epath.Path,
        retention: Retention,
        exchange: Exchange,
        is_awaited: Callable[[int], bool] = lambda step: False,
    ) -> None:
        """`is_awaited` tells whether a follower has yet to read a step."""
        self.root, self._retention = root, retention
        self._exchange, self._is_awaited = exchange, is_awaited
        self._orbax: Any = None
        self._stack = contextlib.ExitStack()
        self._plain_root = self._stack.enter_context(store.plain_name(root))
        store.hide_tracebacks()
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None

    def save(
        self, arrays: Mapping[str, jax.Array], manifest: format.Manifest, assets: dict[str, Any]
    ) -> None:
        """Returns once the arrays have left the devices. `wait` and `check` raise if it failed."""
        import orbax.checkpoint as ocp

        self.wait()
        shapes = {name: [list(array.shape), str(array.dtype)] for name, array in arrays.items()}
        manifest = dataclasses.replace(manifest, arrays=shapes)
        draft = format.step_folder(self.root, manifest.step)
        if not files.is_remote(draft):
            draft = draft.with_suffix(_UNFINISHED)
        with _saving(manifest.step):
            # Weights barely compress, and trying takes several times as long as writing.
            handler = ocp.PyTreeCheckpointHandler(use_compression=False)
            self._orbax = self._orbax or ocp.AsyncCheckpointer(handler)
            self._orbax.save(self._state(draft), args=ocp.args.PyTreeSave(dict(arrays)), force=True)
        self._pending = self._worker.submit(self._commit, draft, manifest, assets)

    def check(self) -> None:
        """Raises if a save has failed, without waiting for one under way."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._worker.shutdown()
            if self._orbax:
                self._orbax.close()
            self._stack.close()

    def _state(self, draft: epath.Path) -> epath.Path:
        return self._plain_root / draft.name / format.STATE

    def _commit(self, draft: epath.Path, manifest: format.Manifest, assets: dict[str, Any]) -> None:
        leader = jax.process_index() == 0
        with _saving(manifest.step):
            self._orbax.wait_until_finished()
            if leader:
                store.merge(self._state(draft))
                store.check_opens(self._state(draft), manifest.arrays)
                files.write_json(draft / format.ASSETS, assets)
            names = self._exchange("save", format.list_files(draft) if leader else None)[0]
            own = names[jax.process_index() :: jax.process_count()]
            share = format.checksums(draft, own)
            # Older steps are about to go, so all of this one must survive a power cut.
            for path in {part for name in own for part in (draft / name, (draft / name).parent)}:
                files.make_durable(path)
            for checksums in self._exchange("save", share):
                manifest.checksums.update(checksums)
            if leader:
                format.write_manifest(draft, manifest)
                if not files.is_remote(draft):
                    files.make_durable(draft)
                    draft.rename(format.step_folder(self.root, manifest.step))
                    files.make_durable(self.root)
                self._prune(manifest.best["step"] if manifest.best else None)
            self._exchange("save", None)

    def _prune(self, best_step: int | None) -> None:
        """Runs only after a commit, so a checkpoint known to be intact always remains."""
        saved_at = {}
        for step in format.list_steps(self.root):
            with contextlib.suppress(format.Damaged):
                saved_at[step] = format.read_manifest(format.step_folder(self.root, step)).saved_at
        for step in self._retention.expired(saved_at, best_step):
            folder = format.step_folder(self.root, step)
            if self._is_awaited(step):
                continue
            if self._retention.todelete_subdir:
                move_aside(folder, self.root / self._retention.todelete_subdir)
            elif files.is_remote(folder):
                (folder / format.MANIFEST).unlink()
                folder.rmtree()
            else:
                files.remove(folder.rename(folder.with_suffix(_UNFINISHED)))


def move_aside(folder: epath.Path, into: epath.Path) -> epath.Path:
    files.make_folder(into)
    names = (folder.name + (f".{n}" if n else "") for n in itertools.count())
    target = next(into / name for name in names if not (into / name).exists())
    if os.path.islink(folder):  # A relative link would lead nowhere from its new place.
        os.symlink(os.path.realpath(folder), target)
        os.unlink(folder)
    else:
        folder.rename(target)
    return target


def clear_unfinished(root: epath.Path) -> None:
    """Removes what a killed trainer was writing or deleting. Only a trainer may call it."""
    for folder in files.matching(root, f"checkpoint_*{_UNFINISHED}"):
        files.remove(folder)
    if files.is_remote(root):  # There, one cannot be told from a step that lost its manifest.
        for folder in root.iterdir():
            if format.step_of(folder) is not None and not (folder / format.MANIFEST).exists():
                move_aside(folder, root / "damaged")


@contextlib.contextmanager
def _saving(step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise a plain Exception for a full disk.
        cause = str(error).partition(" [")[0]
        raise format.StorageError(
            f"Saving step {step} failed: {cause}\nEarlier checkpoints are intact."
        ) from error
