"""Builds Fiddle configs."""

from typing import Any

import fiddle as fdl

from ..core.errors import UserError


def build(configs: Any) -> Any:
    try:
        return fdl.build(configs)
    except UserError as error:
        # Fiddle raises a stand-in that appends the config's path, which helps no user.
        raise UserError(str(error).partition("\n\nFiddle context")[0]) from None
