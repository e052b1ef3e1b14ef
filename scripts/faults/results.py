"""What a user finds in the job folder. It is read here without meshloop's own readers."""

import contextlib
import hashlib
import io
import json
import multiprocessing
import pathlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from sandbox import JOB

Results = dict[tuple[pathlib.Path, Any], Any]
"""By file or folder, and by the step or the trial within it."""
_OUTPUTS = ("eval_out", "decoder_out", "output", "rollouts")
_TIMING = re.compile(r"second|_time|mfu")


class Failure(Exception):
    """Work was lost, a result is wrong, or a command did not end as it should."""


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Failure(complaint)


def checkpoints() -> list[pathlib.Path]:
    return sorted(JOB.glob(f"**/checkpoints/checkpoint_{'[0-9]' * 8}"))


def newest_steps(paths: Iterable[pathlib.Path]) -> dict[pathlib.Path, int]:
    """By `checkpoints` folder. A sweep has several."""
    return {path.parent: int(path.name[-8:]) for path in sorted(paths)}


def sweep_table(output: str) -> list[str]:
    return re.findall(r"^trial_\d+  .*", output, re.MULTILINE)


def observe(skipped: Collection[pathlib.Path] = ()) -> tuple[Results, str | None]:
    """The results, and the state that `--mode=status` tells. They are read in a child, since a
    process that has used TensorStore cannot fork."""
    ours, theirs = multiprocessing.Pipe()

    def look() -> None:
        try:
            theirs.send((dict(_results(skipped)), _state()))
        except Exception as error:
            theirs.send(Failure(f"the results cannot be read: {error!r}"))

    child = multiprocessing.get_context("fork").Process(target=look)
    child.start()
    theirs.close()
    found = ours.recv()
    child.join()
    if isinstance(found, Failure):
        raise found
    return found


def _results(skipped: Collection[pathlib.Path]) -> Iterator[tuple[tuple[pathlib.Path, Any], Any]]:
    for path in set(checkpoints()).difference(skipped):
        yield (path, None), _arrays_digest(path)
    for path in set(JOB.rglob("[!.]*")).difference(skipped):
        if path.name == "metrics.jsonl":
            # A reader takes a line only once it has ended.
            rows = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
            expect(len({row["step"] for row in rows}) == len(rows), f"{path} has a step twice")
            for row in rows:
                yield (path, row["step"]), {k: v for k, v in row.items() if not _TIMING.search(k)}
        elif path.name == "sweep.json":
            for trial in json.loads(path.read_bytes())["trials"]:
                if trial["state"] != "waiting":
                    yield (path, trial["name"]), trial
        elif path.name == "exported":
            yield (path, None), {file.name: _digest(file.read_bytes()) for file in path.iterdir()}
        elif path.is_file() and set(path.parts) & set(_OUTPUTS):
            yield (path, None), _digest(path.read_bytes())


def _arrays_digest(checkpoint: pathlib.Path) -> str:
    import tensorstore

    spec = {"driver": "ocdbt", "base": f"file://{checkpoint.absolute()}/state"}
    store = tensorstore.KvStore.open(spec).result()
    reads = [store.read(key) for key in sorted(store.list().result())]
    expect(reads, f"{checkpoint} has no arrays")
    position = json.loads((checkpoint / "manifest.json").read_bytes())["data_position"]
    return _digest(b"".join([b"%d" % position, *(read.result().value for read in reads)]))


def _state() -> str | None:
    import meshloop

    if not (JOB / "status").exists():
        return None
    with contextlib.redirect_stdout(io.StringIO()):
        return meshloop.status(JOB)["state"]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
