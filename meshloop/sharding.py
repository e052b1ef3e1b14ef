"""Helpers for code that feeds a mesh, or reads from one, by itself."""

from .trainer.backends.sharding import (
    DISPATCH_KEY,
    complete_partition_spec_tree,
    dispatch_input_batch,
    replicate_to_local_data,
)

__all__ = [
    "DISPATCH_KEY",
    "complete_partition_spec_tree",
    "dispatch_input_batch",
    "replicate_to_local_data",
]
