"""Libraries that are slow to load, imported where they are first needed."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

_owns_process = False


def own_process() -> None:
    """Declares that no other program shares this process, as on the command line."""
    global _owns_process
    _owns_process = True


@contextlib.contextmanager
def hidden(module: str) -> Iterator[None]:
    """Makes `module` look absent, unless it is loaded already."""
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault(module, None) is None
    try:
        yield
    finally:
        if is_hidden:
            del modules[module]


def without(module: str) -> contextlib.AbstractContextManager[None]:
    """For importing a library that would load a slow `module` if it found it. A library looks only
    once, so the module is hidden only where nobody else could want the two together."""
    return hidden(module) if _owns_process else contextlib.nullcontext()


@functools.cache
def transformers() -> Any:
    with without("torch"), quiet_transformers():
        import transformers

    return transformers


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its advice is for its own users, and names calls that ours do not make."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
