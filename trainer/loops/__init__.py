"""Experiments, job folders, and one loop for each mode."""
