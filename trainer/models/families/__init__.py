"""Published model families: each one's config, blocks and tensor names, in both directions."""

from . import (
    bert,
    deepseek_v3,
    gemma,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    olmo2,
    phi3,
    smollm3,
    standard,
    t5,
)
from .common import Family, Tensor, require
from .rope_config import read_rope
from .table import get_family, register_family

__all__ = ["Family", "Tensor", "get_family", "read_rope", "register_family", "require", "standard"]

for _module in (gpt2, llama, deepseek_v3, gemma, gpt_neox, gpt_oss, olmo2, phi3, smollm3, t5, bert):
    for _family in _module.FAMILIES:
        register_family(_family)
