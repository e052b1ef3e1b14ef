"""What the launchers run."""

import pathlib
import shutil
import subprocess
import sys

from ..core.errors import RunError, UserError


def own_command() -> list[str]:
    """This meshloop, with this Python, whether it is installed or a checkout."""
    root = pathlib.Path(__file__).parents[2]
    is_checkout = (root / "meshloop").is_dir()
    return [sys.executable, *([str(root / "main.py")] if is_checkout else ["-m", "meshloop"])]


def require(program: str) -> None:
    if not shutil.which(program):
        raise UserError(
            f"There is no {program} on this machine. --dry_run prints what it would get."
        )


def submit(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"{command[0]} refused the job: {done.stderr.strip()}")
    return done.stdout.strip()
