"""Calls an experiment's reward functions, checks their values, and adds them up."""

import math
import numbers
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import RunError
from ..core.protocols import Record

MODEL = "model"


class RolloutFailed(RunError):
    """A row could not be answered or rewarded. The weights are as the last step left them."""


class Reward(NamedTuple):
    """One part of an answer's reward."""

    function: Callable[[Record, str], Any] | None
    """From the row and the answer's text. None stands for the reward model."""
    weight: float = 1.0


def call(
    name: str, function: Callable[[Record, str], Any], prompt: Record, text: str
) -> float | None:
    """One answer's reward from `function`. `prompt` is a record of `RolloutPrompts`."""
    try:
        value = function(prompt["row"] | {"id": prompt["id"]}, text)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"raised {error!r:.200} at {frame.filename}, line {frame.lineno}"
        raise failure(f"The reward '{name}' {reason},", prompt) from error
    return checked(name, value, prompt)


def checked(name: str, value: Any, prompt: Record) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
        raise failure(
            f"The reward '{name}' gave {value!r:.80}, not a finite number or None,", prompt
        )
    return float(value)


def failure(what: str, prompt: Record) -> RolloutFailed:
    return RolloutFailed(f"{what} for the row with id {prompt['id']!r:.80} ({prompt['where']}).")


def total(parts: Mapping[str, float | None], rewards: Mapping[str, Reward]) -> float | None:
    """The weighted sum of the rewards that apply, or None if none does."""
    terms = [rewards[name].weight * value for name, value in parts.items() if value is not None]
    return sum(terms) if terms else None
