"""Reports mistakes in a user's model at their own line, without JAX's long traceback."""

import contextlib
import pathlib
import sysconfig
import traceback
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax

from . import trees
from .errors import RunError, UserError, nearest
from .protocols import Batch

_NOT_AUTHORED = (
    str(pathlib.Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    "<",
)
_UNTRACEABLE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


class MissingMethod(UserError, AttributeError):
    """A model lacks a method that the mode needs."""


def public_methods(model: nn.Module) -> list[str]:
    bases = [base for base in type(model).__mro__ if base not in nn.Module.__mro__]
    found = {name: item for base in reversed(bases) for name, item in vars(base).items()}
    return sorted(
        name
        for name, item in found.items()
        if callable(item) and name[0] != "_" and name != "setup" and not hasattr(item, "nowrap")
    )


def require_method(model: nn.Module, method: str, purpose: str = "") -> None:
    known = public_methods(model)
    if method not in known:
        guess = nearest(method, known, cutoff=0.7)
        raise MissingMethod(
            f"{type(model).__name__} has no method '{method}'{purpose}. "
            + (f"Did you mean '{guess}'? " if guess else "")
            + f"Its methods are: {', '.join(known)}."
        )


def check_per_row(owner: str, outputs: Any, batch: Batch) -> None:
    rows = len(jax.tree.leaves(batch)[0])
    if not isinstance(outputs, dict):
        raise UserError(f"{owner} must give its per-row outputs as a dict of arrays.")
    for name, array in trees.flatten(outputs).items():
        if getattr(array, "shape", ())[:1] != (rows,):
            raise UserError(
                f"{owner} gave '{name}' the shape {list(getattr(array, 'shape', ()))} for a batch "
                f"of {rows} rows. Each output needs one entry for each row, on its first axis."
            )


@contextlib.contextmanager
def in_authors_terms(batch: Batch) -> Iterator[None]:
    """Turns an exception in the author's own file into a few lines that point at it."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_AUTHORED)]
        if not own:
            raise
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, _UNTRACEABLE):
            reason = (
                "This needs an array's value, but the method is compiled. "
                "Use jax.numpy instead of NumPy or float(), and jnp.where instead of `if`."
            )
        fields = ", ".join(
            f"{n}: {x.dtype}{list(x.shape)}" for n, x in trees.flatten(batch).items()
        )
        raise UserError(
            f"{own[-1].name} failed at {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}\n"
            f"{reason}\nThe batch has {fields}."
        ) from error
