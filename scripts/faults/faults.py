"""The five kinds of fault. Each strikes a launch whose victim is paused at its work."""

import dataclasses
import pathlib
import random
import signal
import time
from collections.abc import Callable

import sandbox
from checks import Checks
from launches import Launch
from results import checkpoints, expect

_SILENT_WAIT_SECONDS = 10
_NO_SPACE = "No space left on device"


@dataclasses.dataclass
class Fault:
    """What was done, and the ways in which the launch may end because of it."""

    description: str
    endings: dict[int, str]
    """Each exit status, with a pattern for the message that must come with it."""
    has_landed: bool = True


_KILLED = {-signal.SIGKILL: "", 1: r"process \d on \S+ died"}


def kill(launch: Launch, checks: Checks, chance: random.Random) -> Fault:
    launch.victim.send(signal.SIGKILL)
    return Fault("kill -9", _KILLED)


def interrupt(launch: Launch, checks: Checks, chance: random.Random) -> Fault:
    endings = {75: r"Stopped.* Run the same command to go on"}
    first, *again = chance.choice([["SIGTERM"]] * 3 + [["SIGINT"], ["SIGINT", "SIGINT"]])
    launch.victim.send(signal.Signals[first])
    if again:
        launch.victim.resume()
        time.sleep(chance.uniform(0.005, 0.05))
        launch.victim.send(signal.SIGINT)
        endings[1] = "interrupted"
    return Fault(" and ".join([first, *again]), endings, has_landed=launch.finish() != {0})


def fill_disk(launch: Launch, checks: Checks, chance: random.Random) -> Fault:
    spare = chance.choice([0, 0, 4096, chance.randrange(2**16)])
    sandbox.fill_disk(spare)
    launch.finish()
    sandbox.free_disk()
    return Fault(f"a disk with {spare} bytes free", {1: _NO_SPACE}, _NO_SPACE in launch.output)


def damage(launch: Launch, checks: Checks, chance: random.Random) -> Fault:
    """A checkpoint may be damaged under a live process. Other files are torn by a crash."""
    groups = [sorted(sandbox.JOB.glob(pattern)) for pattern in checks.workload.fragile]
    checkpoint = _checkpoint_to_damage(checks, chance)
    groups += [sorted(checkpoint.rglob("*"))] * 2 if checkpoint else []
    groups = [[p for p in group if p.is_file() and p.stat().st_size > 2] for group in groups]
    if not any(groups):
        launch.victim.send(signal.SIGKILL)
        return Fault("nothing to damage", _KILLED, has_landed=False)
    path = chance.choice(chance.choice([group for group in groups if group]))
    is_of_checkpoint = checkpoint in path.parents
    crashes = not is_of_checkpoint or chance.random() < 0.5
    if crashes:
        launch.victim.send(signal.SIGKILL)
        launch.finish()
    if not path.exists():  # The victim's peer went on for a moment.
        return Fault("nothing to damage", _KILLED, has_landed=False)
    checks.note_damage(checkpoint if checkpoint and is_of_checkpoint else path, path)
    description = f"{_spoil(path, chance)} {path.relative_to(sandbox.JOB)}"
    return Fault(f"kill -9 and {description}", _KILLED) if crashes else Fault(description, {})


def _checkpoint_to_damage(checks: Checks, chance: random.Random) -> pathlib.Path | None:
    """One that the workload reads. Training must have an intact step to fall back to."""
    if checks.workload.reads:
        reads_one = any("restore_checkpoint_step" in flag for flag in checks.workload.flags)
        return checkpoints()[-1] if reads_one else chance.choice(checkpoints())
    last_two = checkpoints()[-2:]
    are_intact = len(last_two) == 2 and not set(last_two) & checks.still_damaged()
    return last_two[1] if are_intact and last_two[0].parent == last_two[1].parent else None


def _spoil(path: pathlib.Path, chance: random.Random) -> str:
    content = bytearray(path.read_bytes())
    how = chance.choice(["missing", "truncated", "zeroed", "bit-flipped", "bit-flipped"])
    place = chance.randrange(len(content) - 1)
    if how == "missing":
        path.unlink()
        return how
    if how == "truncated":
        del content[place:]
    elif how == "zeroed" and any(content[place:]):
        content[place:] = bytes(len(content) - place)
    else:
        content[place] ^= 1 << chance.randrange(8)
    path.write_bytes(content)
    return how


def start_second_writer(launch: Launch, checks: Checks, chance: random.Random) -> Fault:
    """The same command runs until it ends or has to wait, and then the first goes on."""
    endings = {2: r"Another trainer|is not empty"}
    second = Launch(launch.arguments, len(launch.processes), name="second")
    try:
        deadline = time.monotonic() + _SILENT_WAIT_SECONDS
        second.wait_until(
            lambda: (
                second.has_ended()
                or "Waiting for another process" in second.output
                or time.monotonic() > deadline
            )
        )
        statuses = launch.finish(), second.finish()
    finally:
        second.kill()
    checks.ending(second, endings)
    expect(statuses != ({2}, {2}), f"both writers were refused:\n{launch.output}{second.output}")
    return Fault("a second writer", endings)


KINDS: dict[str, Callable[[Launch, Checks, random.Random], Fault]] = {
    "kill": kill,
    "signal": interrupt,
    "full_disk": fill_disk,
    "damage": damage,
    "second_writer": start_second_writer,
}
