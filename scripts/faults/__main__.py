"""Breaks real jobs in seeded ways, and checks that they lose nothing and leave no wrong result.

docs/checkpoints.md has the method.
"""

import argparse
import collections
import itertools
import pathlib
import random
import shutil
import sys
import time

sys.path.insert(1, str(pathlib.Path(__file__).resolve().parents[2]))

import launches
import sandbox
from faults import KINDS
from jobs import Job
from references import unbroken
from results import Failure
from workloads import WORKLOADS, write_data

Counts = collections.Counter[tuple[str, str]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many must land")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first_job", type=int, default=0, help="to repeat one that failed")
    parser.add_argument("--faults_in_a_job", type=int, default=len(KINDS), help="at most")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--keep", type=pathlib.Path, help="a folder for copies of failed jobs")
    parser.add_argument(
        "--cover",
        action="store_true",
        help="go on, for up to as many faults again, until each workload and each kind has had one",
    )
    args = parser.parse_args()
    keep = args.keep and args.keep.absolute()
    counts, failed = Counts(), 0
    with sandbox.entered():
        launches.import_libraries()
        write_data()
        for number in itertools.count(args.first_job):
            name = args.workloads[number % len(args.workloads)]
            job = Job(WORKLOADS[name], unbroken(name), random.Random(f"{args.seed} {number}"))
            started = time.monotonic()
            try:
                job.run(args.faults_in_a_job)
                verdict = "ok"
            except Failure as failure:
                verdict, failed = f"FAILED: {failure}", failed + 1
                if keep:
                    shutil.copytree(sandbox.JOB, keep / f"{args.seed}-{number}", dirs_exist_ok=True)
            title = f"Job {number}, {name}, {time.monotonic() - started:.0f} s"
            print(f"{title}: {'; '.join(job.story)}: {verdict}", flush=True)
            counts.update((name, kind) for kind in job.landed)
            counts[name, "missed"] += job.missed
            covered = {part for pair in +counts if pair[1] in KINDS for part in pair}
            is_short = args.cover and not covered >= {*args.workloads, *KINDS}
            if _landed(counts) >= args.faults * (1 + is_short):
                break
    print(_table(counts, args.workloads))
    print(f"{_landed(counts)} faults in {number + 1 - args.first_job} jobs: {failed} jobs failed.")
    sys.exit(bool(failed))


def _landed(counts: Counts) -> int:
    return sum(count for (_, kind), count in counts.items() if kind in KINDS)


def _table(counts: Counts, names: list[str]) -> str:
    from meshloop.trainer.core import console

    columns = [*KINDS, "missed"]
    rows = [[name, *(counts[name, kind] for kind in columns)] for name in dict.fromkeys(names)]
    return console.table([["workload", *columns], *rows])


if __name__ == "__main__":
    main()
