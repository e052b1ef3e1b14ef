"""A search space over knobs, and the next point to try in it."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..config import values
from ..config.experiment import Experiment
from ..core.errors import UserError, unknown
from ..job.resolve import as_stored

Point = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range of floats to draw from, evenly or on a log scale."""

    low: float
    high: float
    log: bool


class Space:
    """The values that a sweep may give each knob."""

    def __init__(self, experiment: Experiment, given: Mapping[str, Any]) -> None:
        """Each knob has a list of values, or text such as `uniform(0,0.3)` or `log(1e-4,1e-2)`."""
        if not given:
            raise UserError("Name what to search, as in --sweep.learning_rate=[1e-3,3e-3].")
        self.axes: dict[str, Any] = {}
        for name, choice in given.items():
            if name not in experiment.knobs():
                raise unknown("knob", name, experiment.knobs())
            if name in experiment.overridden():
                raise UserError(f"{name} is both set and searched. Leave one out.")
            self.axes[name] = _axis(f"sweep.{name}", choice, experiment.knobs()[name].kind)

    def grid(self) -> list[Point]:
        if any(isinstance(axis, Interval) for axis in self.axes.values()):
            raise UserError("A search over a range needs --num_trials.")
        points = itertools.product(*self.axes.values())
        return [as_stored(dict(zip(self.axes, point, strict=True))) for point in points]

    def suggest(self, tried: Sequence[tuple[Point, float | None]], seed: int) -> Point:
        """Optuna's choice, given each earlier point and its cost, or None if it has no result."""
        try:
            import optuna
        except ImportError:
            raise UserError(
                "--num_trials needs the 'sweep' extra: pip install '.[sweep]'."
            ) from None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        kinds, shapes = optuna.distributions, {}
        for name, axis in self.axes.items():
            if isinstance(axis, Interval):
                kind: Any = (
                    kinds.IntDistribution if type(axis.low) is int else kinds.FloatDistribution
                )
                shapes[name] = kind(axis.low, axis.high, log=axis.log)
            else:
                shapes[name] = kinds.CategoricalDistribution(range(len(axis)))
        # The study is rebuilt from the trials' folders, so there is no database to keep in step.
        sampler = optuna.samplers.TPESampler(seed=(seed + len(tried)) % 2**32, n_startup_trials=5)
        study = optuna.create_study(sampler=sampler)
        for point, cost in tried:
            if params := self._encoded(point):
                state = optuna.trial.TrialState["PRUNED" if cost is None else "COMPLETE"]
                study.add_trial(
                    optuna.trial.create_trial(
                        state=state, value=cost, params=params, distributions=shapes
                    )
                )
        chosen = study.ask(shapes).params
        return as_stored(
            {n: a[chosen[n]] if isinstance(a, list) else chosen[n] for n, a in self.axes.items()}
        )

    def _encoded(self, point: Point) -> Point | None:
        """None if the point lies outside the space, which may have changed since."""
        encoded = {}
        for name, axis in self.axes.items():
            value = point.get(name)
            if isinstance(axis, list) and value in as_stored(axis):
                encoded[name] = as_stored(axis).index(value)
            elif (
                isinstance(axis, Interval) and value is not None and axis.low <= value <= axis.high
            ):
                encoded[name] = value
            else:
                return None
        return encoded


def _axis(name: str, choice: Any, kind: Any) -> list[Any] | Interval:
    if isinstance(choice, str) and (found := re.fullmatch(r"(uniform|log)\((.+),(.+)\)", choice)):
        low, high = (values.parse(name, end.strip(), kind) for end in found.groups()[1:])
        are_numbers = {type(low), type(high)} <= {int, float}
        if not are_numbers or low >= high or (found[1] == "log" and low <= 0):
            raise UserError(f"{name}: {choice} needs two rising numbers, above 0 for log.")
        return Interval(low, high, found[1] == "log")
    if isinstance(choice, str):
        text = choice if choice.startswith("[") else f"[{choice}]"
        choice = values.parse(name, text, list[Any])
    read = [(values.parse if isinstance(x, str) else values.check)(name, x, kind) for x in choice]
    if not read:
        raise UserError(f"{name} has no values.")
    return read
