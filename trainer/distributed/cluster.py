"""This process's place among several: from the flags, or from a cluster manager's variables."""

import dataclasses
import glob
import re
import zlib
from collections.abc import Mapping

from ..core.errors import UserError

Environment = Mapping[str, str]
ADDRESS, COUNT = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES"
SLICES, SLICE = "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID"
SLICE_COORDINATOR = "MEGASCALE_COORDINATOR_ADDRESS"


@dataclasses.dataclass(frozen=True)
class Place:
    """This process's index among all, and the coordinator's address."""

    address: str
    count: int
    index: int
    gpus: list[int] | None = None
    """This process's share of its machine's GPUs; None is all that it can see."""

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")


def from_flags(address: str | None, count: int | None, index: int | None) -> Place | None:
    if (address, count, index) == (None, None, None):
        return None
    if address is None or count is None or index is None:
        raise UserError("--server_addr, --num_hosts and --host_idx go together: give all three.")
    if not re.fullmatch(r"\S+:\d{1,5}", address):
        raise UserError(f"--server_addr must look like HOST:PORT, not {address!r}.")
    if not 0 <= index < count:
        raise UserError(f"--host_idx ({index}) must be from 0 to --num_hosts - 1 ({count - 1}).")
    return Place(address, count, index)


def detect(variables: Environment) -> Place | None:
    """Settings count only when they are complete: a stray variable must not start a long wait."""
    for manager in (_kubernetes, _open_mpi, _slurm, _tpu):
        try:
            place = manager(variables)
        except UserError:
            raise
        except KeyError, ValueError, IndexError:
            continue
        if place and place.count > 1 and 0 <= place.index < place.count:
            return place
    return None


def allotted_platform(variables: Environment) -> str:
    """The accelerator that a cluster manager has given this job, unless the user chose JAX's."""
    if variables.get("JAX_PLATFORMS"):
        return ""
    if variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS"):
        return "gpu"
    return "tpu" if "TPU_WORKER_ID" in variables else ""


def gpu_share(variables: Environment, index: int, count: int) -> list[int] | None:
    """The GPUs of process `index` of the `count` on this machine. A process alone takes all."""
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    total = len(glob.glob("/dev/nvidia[0-9]*") if visible is None else re.findall("[^,]+", visible))
    if count == 1 or total < count or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    if total % count:
        raise UserError(f"{count} processes cannot share this machine's {total} GPUs evenly.")
    return list(range(total))[index * total // count :][: total // count]


def _kubernetes(variables: Environment) -> Place:
    """Each TPU slice is a Job, whose pods count from 0."""
    count, slices = int(variables[COUNT]), int(variables.get(SLICES, 1))
    first = int(variables.get(SLICE, 0)) * (count // slices)
    return Place(variables[ADDRESS], count, first + int(variables["JOB_COMPLETION_INDEX"]))


def _open_mpi(variables: Environment) -> Place:
    count, index, local_count, local_index = (
        int(variables[f"OMPI_COMM_WORLD_{name}"])
        for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    )
    launcher = re.search(r"tcp://([^,:]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    host = "127.0.0.1" if local_count == count else launcher[1] if launcher else ""
    if not (host or ADDRESS in variables):
        raise UserError(f"Open MPI does not say where rank 0 runs. Add -x {ADDRESS}=HOST:PORT.")
    job = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid", "")
    gpus = gpu_share(variables, local_index, local_count)
    return Place(_address(variables, host, job), count, index, gpus)


def _slurm(variables: Environment) -> Place | None:
    """Only a step of `srun` has these; a batch script alone does not."""
    if "SLURM_PTY_PORT" in variables:  # An interactive shell is one task, whatever was allocated.
        return None
    first_node = re.split(r",(?![^\[]*\])", variables["SLURM_STEP_NODELIST"])[0]
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first_node)
    job = f"{variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID', 0)}"
    count = int(variables.get("SLURM_STEP_NUM_TASKS") or variables["SLURM_NTASKS"])
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(size) for size, repeats in groups for _ in range(int(repeats or 1))]
    local_count = tasks[int(variables.get("SLURM_NODEID", 0))] if tasks else 1
    is_bound = "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get(
        "SLURM_TRES_PER_TASK", ""
    )
    gpus = gpu_share(variables, int(variables["SLURM_LOCALID"]), 1 if is_bound else local_count)
    return Place(_address(variables, host, job), count, int(variables["SLURM_PROCID"]), gpus)


def _tpu(variables: Environment) -> Place:
    hosts = variables["TPU_WORKER_HOSTNAMES"].split(",")
    slices = int(variables.get(SLICES, 1))
    first = variables[SLICE_COORDINATOR] if slices > 1 else hosts[0]
    index = int(variables.get(SLICE, 0)) * len(hosts)
    index += int(variables["TPU_WORKER_ID"])
    return Place(_address(variables, first.partition(":")[0], "tpu"), slices * len(hosts), index)


def _address(variables: Environment, host: str, job: str) -> str:
    """The port differs between jobs, and lies below those that the system hands out."""
    port = variables.get("JAX_COORDINATOR_PORT") or 20_000 + zlib.crc32(job.encode()) % 10_000
    return variables.get(ADDRESS) or f"{host}:{port}"
