"""The one checkpoint format: writing, reading and retention."""
