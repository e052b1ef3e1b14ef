"""Takes one job through its faults to its end."""

import math
import random

from checks import Checks
from faults import KINDS, Fault
from launches import Launch
from references import Reference, prepare_folder
from results import expect
from sandbox import JOB
from workloads import TEXTS, Workload


class Job:
    """Each launch recovers from one fault and is the victim of the next."""

    def __init__(self, workload: Workload, reference: Reference, chance: random.Random) -> None:
        self._workload, self._reference, self._chance = workload, reference, chance
        self._checks = Checks(workload, reference)
        self.story: list[str] = []
        self.landed: list[str] = []
        self.missed = 0

    def run(self, most_faults: int) -> None:
        prepare_folder(self._workload)
        kinds = self._chance.sample(list(KINDS), most_faults)
        if self._chance.random() < 0.8:  # One of two writers ends the job, so it mostly goes last.
            kinds.sort(key=lambda kind: kind == "second_writer")
        # The first launch without a fault may only find that its checkpoint is damaged.
        for kind in [*kinds, None, None]:
            if not self._checks.is_done:
                self._launch(kind)
        expect(self._checks.is_done, "it does not finish")

    def _launch(self, kind: str | None) -> None:
        self._checks.before_launch()
        victim = self._chance.randrange(self._workload.processes)
        pause_at = self._aim(victim, kind) if kind else math.inf
        launch = Launch(self._workload.arguments, self._workload.processes, victim, pause_at)
        try:
            endings = self._strike(launch, kind).endings if kind else {}
            launch.finish()
        finally:
            launch.kill()
        self._checks.after_launch(launch, endings)

    def _aim(self, victim: int, kind: str) -> float:
        """At an operation that is still to come, as far as that can be told."""
        done = self._share_done()
        earliest = 0.3 if kind == "damage" and not done else 0  # Before that, little is there.
        left = self._reference.operations[victim] * max(1 - done, 0.1)
        return self._chance.uniform(earliest, 0.98) * left

    def _share_done(self) -> float:
        if not self._workload.reads:
            last_steps = self._reference.last_steps
            return sum(self._checks.newest_intact().values()) / sum(last_steps.values())
        outputs = sum("_shard_" in path.name for path, _ in self._reference.results)
        receipts = len(list(JOB.glob("status/*/*.json")))
        rows = sum(path.read_bytes().count(b"\n") for path in JOB.glob("output/*/.*.draft"))
        return max(receipts / max(outputs, 1), rows / TEXTS / 2)  # Rows are half of infer's work.

    def _strike(self, launch: Launch, kind: str) -> Fault:
        # A delay lands it inside a step, or inside a write that a library makes.
        delay = self._chance.choice([0, 0, 0.005, 0.03]) * self._chance.expovariate()
        if launch.pause(delay):
            self._checks.nothing_is_lost()
            fault = KINDS[kind](launch, self._checks, self._chance)
            moment = f"{delay * 1000:.0f} ms after" if delay else "before"
            fault.description += f", {moment} {launch.victim.progress.last.decode()}"
        else:
            fault = Fault(f"{kind}, too late", {}, has_landed=False)
        self.story.append(fault.description + ("" if fault.has_landed else " (missed)"))
        if fault.has_landed:
            self.landed.append(kind)
        else:
            self.missed += 1
        return fault
