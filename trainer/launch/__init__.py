"""Starts jobs: as local processes, under Slurm, or on Kubernetes."""
