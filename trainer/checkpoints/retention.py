"""Which checkpoints stay."""

import dataclasses
import re
from collections.abc import Mapping

from ..core.errors import UserError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclasses.dataclass(frozen=True)
class Retention:
    """The rules by which old checkpoints are kept or removed."""

    max_to_keep: int | None = None
    keep_interval_seconds: float | None = None
    keep_best: bool = False
    todelete_subdir: str | None = None

    def __post_init__(self) -> None:
        name = self.todelete_subdir
        if name is not None and not re.fullmatch(r"(?!checkpoint_\d)\w[\w.-]*", name):
            raise UserError(
                f"--checkpoint_todelete_subdir must be a plain folder name, not {name!r}."
            )

    def expired(self, saved_at: Mapping[int, float], best_step: int | None) -> list[int]:
        """Depends only on what the checkpoints record, so a restart changes nothing."""
        steps = sorted(saved_at)
        kept = set(steps[-self.max_to_keep :] if self.max_to_keep else steps)
        if self.keep_best and best_step is not None:
            kept.add(best_step)
        if self.keep_interval_seconds:
            due = float("-inf")
            for step in steps:
                if saved_at[step] >= due:
                    kept.add(step)
                    due = saved_at[step] + self.keep_interval_seconds
        return [step for step in steps if step not in kept]


def parse_duration(knob: str, duration: str | int | None) -> float | None:
    if not duration:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(duration).lower())
    if not match:
        raise UserError(f"{knob} must be a duration such as 90s, 30m, 12h or 2d, not {duration!r}.")
    return float(match[1]) * _SECONDS[match[2]]
