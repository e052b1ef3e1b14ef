"""Experiments, their knobs, and the settings of one launch."""
