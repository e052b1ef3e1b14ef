"""Cluster profiles for `--mode=launch --cluster=NAME`. `--runtime.KEY=VALUE` changes a setting."""

from ml_collections import ConfigDict

# JAX would take only three quarters of each GPU's memory.
_EIGHT_GPUS = {"gpus_per_node": 8, "environment": {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}}

PROFILES = {
    "local": ConfigDict({"launcher": "local", "processes_per_node": 2}),
    "slurm": ConfigDict({"launcher": "slurm"}),
    "kubernetes": ConfigDict({"launcher": "kubernetes"}),
    "jobset": ConfigDict({"launcher": "jobset"}),
    "llama8b": ConfigDict({"launcher": "slurm", "nodes": 8, **_EIGHT_GPUS}),
    "llama70b": ConfigDict({"launcher": "slurm", "nodes": 32, "grace_seconds": 300, **_EIGHT_GPUS}),
}
