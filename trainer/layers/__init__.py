"""The layers that a model is made of. Subclass one, or put your own in a block's config."""

from .attention import Attention
from .block import Block, PostNormBlock
from .cache import attend, extend_cache
from .context import Context
from .cross_attention import CrossAttention, CrossBlock
from .dropout import dropout
from .latent_attention import LatentAttention
from .linear import Linear, weight
from .mlp import Mlp
from .moe import MoE
from .norm import Norm
from .rope import LongRope, Rope, Yarn

__all__ = [
    "Attention",
    "Block",
    "Context",
    "CrossAttention",
    "CrossBlock",
    "LatentAttention",
    "Linear",
    "LongRope",
    "Mlp",
    "MoE",
    "Norm",
    "PostNormBlock",
    "Rope",
    "Yarn",
    "attend",
    "dropout",
    "extend_cache",
    "weight",
]
