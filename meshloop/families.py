"""What a Hugging Face family is made of, for `register_family`."""

from .trainer.models.families import *  # noqa: F403
from .trainer.models.families import __all__ as __all__
