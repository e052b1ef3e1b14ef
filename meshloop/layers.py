"""The layers that a model is made of, for model authors."""

from .trainer.layers import *  # noqa: F403
from .trainer.layers import __all__ as __all__
