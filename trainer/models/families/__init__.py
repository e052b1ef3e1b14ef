"""Published model families: each one's config, blocks and tensor names, in both directions."""

from . import gpt2, llama
from .common import Family, Tensor, require
from .table import get_family, register_family

__all__ = ["Family", "Tensor", "get_family", "register_family", "require"]

for _family in (gpt2.GPT2, *llama.FAMILIES):
    register_family(_family)
