"""Imports the code that registers experiments: built-in, from plugins, and the user's own."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import pathlib
import sys

from ..trainer.core.errors import UserError

PLUGIN_GROUP = "meshloop.experiments"


def load_built_ins() -> None:
    for module in ("lm", "hf", "vision"):
        importlib.import_module(f"meshloop.configs.{module}")


@functools.cache
def load_plugins() -> None:
    for entry_point in importlib.metadata.entry_points(group=PLUGIN_GROUP):
        entry_point.load()


def load_module(module_or_file: str) -> None:
    """A module's name is looked for in the working folder first, as `python -m` would."""
    if module_or_file.endswith(".py") or os.sep in module_or_file:
        _load_file(pathlib.Path(module_or_file).expanduser().resolve())
        return
    sys.path.insert(0, os.getcwd())
    try:
        importlib.import_module(module_or_file)
    except ModuleNotFoundError as error:
        # A module that is there but fails to import its own needs deserves its traceback.
        if not f"{module_or_file}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"--module: there is no module '{module_or_file}' here or installed."
        ) from None


def _load_file(path: pathlib.Path) -> None:
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"--module: {path} is not a Python file.")
    # Last on the path, so that it finds its neighbours but they hide no library.
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]
    loaded = sys.modules.get(spec.name)
    if getattr(loaded, "__file__", None) == str(path):
        return
    if loaded and spec.name in (
        *sys.stdlib_module_names,
        *importlib.metadata.packages_distributions(),
    ):
        raise UserError(
            f"--module: {path.name} would hide the library '{spec.name}'. Rename the file."
        )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    # Python's cached bytecode misses an edit of the same length within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
