"""Cluster profiles for `--mode=launch --cluster=NAME`. `--runtime.KEY=VALUE` changes a setting."""

from ml_collections import ConfigDict

PROFILES = {
    "local": ConfigDict({"launcher": "local", "processes_per_node": 2}),
    "slurm": ConfigDict({"launcher": "slurm"}),
    "kubernetes": ConfigDict({"launcher": "kubernetes"}),
    "jobset": ConfigDict({"launcher": "jobset"}),
    "llama8b": ConfigDict({"launcher": "slurm", "nodes": 8, "gpus_per_node": 8}),
    "llama70b": ConfigDict(
        {"launcher": "slurm", "nodes": 32, "grace_seconds": 300, "gpus_per_node": 8}
    ),
}
