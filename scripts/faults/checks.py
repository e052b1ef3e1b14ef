"""What must hold for a job after each of its launches, given the damage that it has suffered."""

import math
import pathlib
import re

import results
from launches import Launch
from references import Reference
from results import checkpoints, expect
from sandbox import JOB
from workloads import Workload

_LONGEST_MESSAGE = 600
_START = r"Job folder: (\S+)\n(?:Moved .*\n)*(?:(?:Resuming|Training .*) at step (\d+)|train,)"


class Checks:
    """Raises `Failure` as soon as work is lost, or a user could see something wrong."""

    def __init__(self, workload: Workload, reference: Reference) -> None:
        self.workload, self._reference = workload, reference
        self.is_done = False
        self._damaged: dict[pathlib.Path, int] = {}
        """The inode of each damaged file or checkpoint, which tells it from its replacement."""
        self._backups: dict[pathlib.Path, bytes] = {}
        self._committed: dict[object, float] = {}
        self._start: dict[pathlib.Path, int] = {}
        self._lost_a_result = self._has_succeeded = self._has_new_damage = False

    def note_damage(self, result: pathlib.Path, file: pathlib.Path) -> None:
        """`file` is about to be damaged. `result` is its checkpoint, or else the file itself."""
        self._damaged[result] = result.stat().st_ino
        self._committed, self._has_new_damage = {}, True
        if result == file:
            self._lost_a_result = True
        elif self.workload.reads:
            self._backups.setdefault(file, file.read_bytes())

    def still_damaged(self) -> set[pathlib.Path]:
        return {p for p, inode in self._damaged.items() if p.exists() and p.stat().st_ino == inode}

    def newest_intact(self) -> dict[pathlib.Path, int]:
        return results.newest_steps(set(checkpoints()) - self.still_damaged())

    def before_launch(self) -> None:
        self._start = self.newest_intact()
        self._has_succeeded = self._has_new_damage = False

    def after_launch(self, launch: Launch, endings: dict[int, str]) -> None:
        self.ending(launch, endings)
        self.nothing_is_lost()
        if not self._has_new_damage:
            self._started_at_the_newest_step(launch.output)
        if stopped := re.search(r"with step (\d+) saved", launch.output):
            expect(int(stopped[1]) in self.newest_intact().values(), "it did not save its step")
        # An export that is there must be whole, since no later one would replace it.
        has_exported = (JOB / "exported").exists()
        self.is_done = has_exported or (self._has_succeeded and not self._has_new_damage)
        if self.is_done or "is damaged" in launch.output:
            self._restore_backups()
        self._results_are_right(launch.output)

    def ending(self, launch: Launch, endings: dict[int, str]) -> None:
        """It has succeeded, or failed in one of these ways and with a short message."""
        output, endings = launch.output, {0: ""} | endings
        if self.still_damaged():
            found = "is damaged|damaged steps|changed while" if self._backups else "changed while"
            endings[1] = "|".join(filter(None, [endings.get(1), found]))
        expect("Traceback" not in output, f"it shows a traceback:\n{output}")
        for process in launch.processes:
            status = process.status
            expect(status in endings, f"it exited with {status}:\n{output}")
            if status and status > 0:
                message = process.output.partition("meshloop: ")[2]
                is_clear = re.search(endings[status], message) and len(message) < _LONGEST_MESSAGE
                expect(is_clear, f"its message for status {status} is unclear:\n{output}")
        if {process.status for process in launch.processes} == {0}:
            is_same = results.sweep_table(output) == self._reference.sweep_table
            expect(is_same, f"its table differs:\n{output}")
            self._has_succeeded = True

    def nothing_is_lost(self) -> None:
        """No newest step goes back, no draft loses a row, and no stored result is made again."""
        now: dict[object, float] = dict(self.newest_intact().items())
        if self.workload.reads and not self._lost_a_result:
            now |= {(p, p.stat().st_mtime_ns): 1 for p in JOB.glob("status/*/*.json")}
            for draft in JOB.glob("*/*/.*.draft"):
                output = draft.with_name(draft.name[1:].rsplit(".", 2)[0])
                now[output] = draft.read_bytes().count(b"\n")
            now |= {p: math.inf for p in JOB.glob("*/*/[!.]*") if p in self._committed}
        for name, level in self._committed.items():
            expect(now.get(name, 0) >= level, f"{name} fell from {level} to {now.get(name)}")
        self._committed = now

    def _started_at_the_newest_step(self, output: str) -> None:
        for folder, step in re.findall(_START, output):
            wanted = self._start.get(pathlib.Path(folder, "checkpoints").relative_to(JOB.cwd()), 0)
            expect(int(step or 0) == wanted, f"it should start at step {wanted}:\n{output}")

    def _restore_backups(self) -> None:
        """As a user would, once told of the damage. Only a trainer can replace a checkpoint."""
        if self._backups:
            self._damaged = {path: n for path, n in self._damaged.items() if not path.is_dir()}
        while self._backups:
            path, content = self._backups.popitem()
            path.write_bytes(content)

    def _results_are_right(self, output: str) -> None:
        """Whatever is there equals the unbroken run's. At the end, all is there."""
        skipped = {path for path in self.still_damaged() if path.is_dir() or not self.is_done}
        if not self.is_done:  # This file is rewritten for each step, damaged rows and all.
            skipped |= {path for path in self._damaged if path.name == "metrics.jsonl"}
        (found, state), wanted = results.observe(skipped), self._reference.results
        for key in sorted(found.keys() | wanted.keys(), key=str):
            if key[0].parent.name == "checkpoints" and not (key in found and key in wanted):
                continue  # A signal saves a step of its own, which changes what is kept.
            if key in found or self.is_done:
                complaint = f"{key} is {found.get(key)}, not {wanted.get(key)}:\n{output}"
                expect(found.get(key) == wanted.get(key), complaint)
        if self.is_done:
            expect(self.newest_intact() == self._reference.last_steps, "its last step is missing")
            drafts = [*JOB.glob(".exported.*/*"), *JOB.rglob("*.unfinished")]
            expect(not drafts, f"it has left {drafts}")
        if found and not self.workload.reads and not self._reference.sweep_table:
            self._state_is_true(state)

    def _state_is_true(self, state: str | None) -> None:
        is_at_the_end = results.newest_steps(checkpoints()) == self._reference.last_steps
        true = {"finished"} if self.is_done else {"stopped", "failed"}
        expect(state in true or (state == "finished" and is_at_the_end), f"status says {state}")
