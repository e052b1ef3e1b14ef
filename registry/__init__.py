"""Experiments by name."""

from .discovery import load_module
from .names import get_model, register, registered

__all__ = ["get_model", "load_module", "register", "registered"]
