"""Errors that are reported without a traceback, each with its exit status."""

import difflib
from collections.abc import Iterable


class RunError(RuntimeError):
    """The run cannot go on, for a reason that needs no traceback."""

    exit_status = 1


class UserError(RunError, ValueError):
    """A mistake in the command, the config or the data."""

    exit_status = 2


class Preempted(RunError):
    """A signal stopped the run after its work was saved. Relaunching continues it."""

    exit_status = 75


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_folded = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "") -> UserError:
    match = nearest(name, known)
    guess = f"Did you mean '{match}'?" if match else ""
    return UserError(" ".join(filter(None, [f"Unknown {kind} '{name}'.", guess, hint])))
