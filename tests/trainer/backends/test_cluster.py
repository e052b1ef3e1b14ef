import pytest
from meshloop.trainer.distributed.cluster import detect

from meshloop import UserError

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "gpu[008-009,012],cpu1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "0",
}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "4", "LOCAL_RANK": "3"}.items()
}
KUBERNETES = {
    "JAX_COORDINATOR_ADDRESS": "job-0.job:8476",
    "JAX_NUM_PROCESSES": "4",
    "JOB_COMPLETION_INDEX": "3",
}
TPU = {"TPU_WORKER_HOSTNAMES": "a,b,c,d", "TPU_WORKER_ID": "3"}


@pytest.mark.parametrize(
    ("variables", "host"),
    [(SLURM, "gpu008"), (MPI, "127.0.0.1"), (KUBERNETES, "job-0.job"), (TPU, "a")],
)
def test_complete_settings_count_and_stray_ones_do_not(variables, host):
    place = detect(variables)
    assert (place.host, place.count, place.index) == (host, 4, 3)
    for name in variables:
        assert detect({key: value for key, value in variables.items() if key != name}) is None


def test_one_task_or_an_interactive_shell_is_no_cluster():
    assert detect(SLURM | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}) is None
    assert detect(SLURM | {"SLURM_PTY_PORT": "1"}) is None
    assert detect(SLURM | {"SLURM_PROCID": ""}) is None


def test_every_gpu_of_a_node_is_used_once():
    assert detect(SLURM | EIGHT | {"SLURM_STEP_TASKS_PER_NODE": "1(x4)"}).gpus is None
    shared = SLURM | EIGHT | {"SLURM_STEP_TASKS_PER_NODE": "1(x2),2", "SLURM_NODEID": "2"}
    assert [detect(shared | {"SLURM_LOCALID": n}).gpus for n in "01"] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert detect(shared | {"SLURM_GPUS_PER_TASK": "8"}).gpus is None
    assert detect(MPI | EIGHT).gpus == [6, 7]
    with pytest.raises(UserError, match=r"3 processes .* 8 GPUs"):
        detect(SLURM | EIGHT | {"SLURM_STEP_TASKS_PER_NODE": "3,1"})


def test_tpu_slices_are_numbered_in_turn():
    slices = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1"}
    place = detect(TPU | slices | {"MEGASCALE_COORDINATOR_ADDRESS": "first:8080"})
    assert (place.host, place.count, place.index) == ("first", 8, 7)
