"""Registering experiments, and looking them up by any unambiguous dotted suffix."""

import inspect
import os

from ..trainer.config.experiment import Experiment
from ..trainer.core.errors import UserError, nearest
from . import discovery

_experiments: dict[str, tuple[type[Experiment], str, int]] = {}


def register[E: type[Experiment]](experiment: E) -> E:
    """A class decorator. The name is the class's module and its own, as in `mine.Deeper`."""
    if not (isinstance(experiment, type) and issubclass(experiment, Experiment)):
        raise UserError(f"register takes a subclass of meshloop.Experiment, not {experiment!r}.")
    experiment.check_names()  # A misspelt knob is best reported where it was written.
    name, caller = experiment.qualified_name(), inspect.stack(0)[1]
    file, line = caller.filename, caller.lineno
    if name in _experiments:
        _, first_file, first_line = _experiments[name]
        # Running the same line again, or a notebook's cell, redefines the experiment.
        in_notebook = experiment.__module__ == "__main__" and file != first_file
        is_rerun = line == first_line and os.path.realpath(file) == os.path.realpath(first_file)
        if not (is_rerun or in_notebook):
            raise UserError(
                f"{name} is registered twice: at {first_file}:{first_line} and at {file}:{line}."
            )
    _experiments[name] = experiment, file, line
    return experiment


def registered() -> dict[str, type[Experiment]]:
    discovery.load_built_ins()
    discovery.load_plugins()
    return {name: entry[0] for name, entry in sorted(_experiments.items())}


def get_model(name: str) -> type[Experiment]:
    experiments = registered()
    for suffix in (name, name.removeprefix("meshloop.").removeprefix("configs.")):
        if suffix in experiments:
            return experiments[suffix]
        matches = [full for full in experiments if full.endswith(f".{suffix}")]
        if len(matches) == 1:
            return experiments[matches[0]]
        if matches:
            raise UserError(f"'{name}' could mean {' or '.join(matches)}. Give more of the name.")
    by_suffix = {
        full.split(".", max(full.count(".") - name.count("."), 0))[-1]: full for full in experiments
    }
    raise UserError(
        f"Unknown model '{name}'. Did you mean '{by_suffix[nearest(name, by_suffix) or '']}'?\n"
        "--mode=list shows the registered ones, and --module=FILE loads your own."
    )
