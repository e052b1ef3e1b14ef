import json
import os
import pathlib
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from meshloop.trainer.distributed import cluster
from support import ROOT

from meshloop import cli, flags

AWKWARD = 'it\'s "$(touch ran)" `touch ran` $$ \\ %j\n#SBATCH --nodes=9\n- a: b'
POD = ["--runtime.image=example/meshloop", "--runtime.volume=claim", "--job_log_dir=/data/a job"]


def dry_run(capsys, *arguments, status=0):
    assert cli.run(["--mode=launch", "--model=Tiny", "--dry_run", *arguments]) == status
    assert not os.listdir()
    return capsys.readouterr()[bool(status)]


@pytest.mark.parametrize(("status", "requeued"), [(75, True), (1, False), (0, False)])
def test_the_slurm_script_keeps_values_as_text_and_requeues_on_75(capsys, status, requeued):
    script = dry_run(
        capsys,
        f"--cluster={ROOT}/scripts/clusters/my_cluster.py",
        "--runtime.evaluator=false",
        f"--fdl.stop={AWKWARD}",
        f"--runtime.environment={ {'NOTE': AWKWARD} }",
        "--eval_on_test",
    )
    header = script[: script.index("\ncd ")].splitlines()
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=8", "#SBATCH --qos=normal"} < set(header)
    for name, ending in {"srun": status, "scontrol": 0}.items():
        pathlib.Path(name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n"
            f"json.dump([sys.argv, os.environ['NOTE']], open('{name}.json', 'w'))\n"
            f"sys.exit({ending})"
        )
        os.chmod(name, 0o755)
    variables = {"PATH": os.getcwd(), "SLURM_JOB_ID": "5"}
    assert subprocess.run(["/bin/bash", "-c", script], env=variables).returncode == status
    arguments, note = json.loads(pathlib.Path("srun.json").read_text())
    command = flags.parse(arguments[arguments.index("--mode=train") :])
    assert command.knobs["stop"] == note == AWKWARD and not os.path.exists("ran")
    assert command.flags["eval_on_test"]
    assert command.runtime == {"expected_platform": "gpu", "expected_devices": "16"}
    assert os.path.exists("scontrol.json") == requeued


@pytest.mark.parametrize("launcher", ["kubernetes", "jobset"])
def test_manifests_fit_kubernetes_schemas_and_connect_their_pods(capsys, launcher):
    sizes = ["--runtime.nodes=4", "--runtime.gpus_per_node=8", "--runtime.evaluator=true"]
    text = dry_run(capsys, f"--cluster={launcher}", *POD, *sizes, f"--fdl.stop={AWKWARD}")
    manifests = [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": found["metadata"]}
        | found["spec"]["replicatedJobs"][0]["template"]
        if found["kind"] == "JobSet"
        else found
        for found in yaml.safe_load_all(text)
    ]
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.31", strict=True)
    trainer, evaluator = (found["spec"] for found in manifests if found["kind"] == "Job")
    assert (trainer["completions"], evaluator["completions"]) == (4, 1)
    [container] = trainer["template"]["spec"]["containers"]
    command = flags.parse([part.replace("$$", "$") for part in container["command"][1:]])
    assert command.knobs["stop"] == AWKWARD
    assert "$(" not in "".join(container["command"]).replace("$$", "")
    variables = {item["name"]: item["value"] for item in container["env"]}
    place = cluster.detect(variables | {"JOB_COMPLETION_INDEX": "2"})
    assert (place.count, place.index) == (4, 2)
    assert place.host.endswith(f"-0.{manifests[0]['metadata']['name']}")


def test_pods_ask_for_a_fast_network_and_span_tpu_slices(capsys):
    settings = {"nodes": 4, "slices": 3, "tpus_per_node": 4, "host_network": "true"}
    settings |= {"resources": "{rdma/ib: 8}", "capabilities": "[IPC_LOCK]"}
    settings |= {"annotations": "{k8s.v1.cni.cncf.io/networks: 'a,b'}"}
    settings |= {"tolerations": "[{key: google.com/tpu, operator: Exists}]"}
    given = [f"--runtime.{name}={value}" for name, value in settings.items()]
    [jobs] = yaml.safe_load(dry_run(capsys, "--cluster=jobset", *POD, *given))["spec"][
        "replicatedJobs"
    ]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}} | jobs["template"]
    kubernetes_validate.validate(job, "1.31", strict=True)
    pod = job["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"google.com/tpu": "4", "rdma/ib": "8"}
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "a,b"}
    assert pod["spec"]["tolerations"][0]["operator"] == "Exists" and pod["spec"]["hostNetwork"]
    assert "--runtime.expected_platform=tpu" in container["command"] and jobs["replicas"] == 3
    variables = {item["name"]: item.get("value", "2") for item in container["env"]}
    place = cluster.detect(variables | {"JOB_COMPLETION_INDEX": "1"})
    assert (place.count, place.index) == (12, 9)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--cluster=slrum"], "Did you mean 'slurm'"),
        (["--cluster=absent.py"], "get_config()"),
        (["--runtime.nodes=2"], "no effect with the local launcher"),
        (["--runtime.node=2"], "Did you mean 'nodes'"),
        (["--fdl.batch_size=0"], "batch_size must be"),
        (["--launch_mode=eval", "--eval_on_test"], "no effect"),
        (["--num_hosts=2"], "--runtime.nodes"),
        (["--cluster=slurm", "--runtime.partition=a\ntouch ran"], "line break"),
        (["--cluster=slurm", "--runtime.environment={'A;B': 1}"], "not a variable"),
        (["--cluster=kubernetes"], "--runtime.image"),
        (["--cluster=kubernetes", "--runtime.image=a"], "would be lost with the pod"),
        (["--cluster=jobset", *POD, "--runtime.name=My Job"], "lower-case"),
    ],
)
def test_mistakes_are_refused_before_anything_is_submitted(capsys, arguments, advice):
    assert advice in dry_run(capsys, *arguments, status=2)
