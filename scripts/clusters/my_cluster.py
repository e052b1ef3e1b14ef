"""A profile to adapt: --mode=launch --cluster=scripts/clusters/my_cluster.py."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    profile = ConfigDict()
    profile.launcher = "slurm"
    profile.partition = "gpu"
    profile.nodes = 2
    profile.gpus_per_node = 8
    profile.time_limit = "24:00:00"
    profile.sbatch_options = ["--qos=normal"]
    profile.environment = {"NCCL_DEBUG": "WARN"}
    profile.evaluator = True
    return profile
