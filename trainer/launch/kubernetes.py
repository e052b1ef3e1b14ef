"""An indexed Job with the Service that lets its pods find each other, or a JobSet."""

import pathlib
import re
from typing import Any

import yaml

from ..core import console, files
from ..core.errors import Preempted, UserError
from ..distributed.cluster import ADDRESS, COUNT, SLICE, SLICE_COORDINATOR, SLICES
from .commands import submit
from .plan import Group, LaunchPlan

PROGRAM = "kubectl"
Manifest = dict[str, Any]
_PORT = 8476


def render(plan: LaunchPlan) -> str:
    profile = plan.profile
    if not profile.image:
        raise UserError("Name an image that has meshloop in it, with --runtime.image=NAME.")
    on_volume = profile.volume and pathlib.PurePath(plan.folder).is_relative_to(profile.mount_path)
    if not (on_volume or files.is_remote(plan.folder)):
        raise UserError(
            f"{plan.folder} would be lost with the pod. Put --job_log_dir in gs://, or under "
            f"{profile.mount_path} with --runtime.volume=CLAIM."
        )
    make = _job_set if profile.launcher == "jobset" else _job_and_service
    manifests = [manifest for group in plan.groups for manifest in make(plan, group)]
    return yaml.safe_dump_all(manifests, sort_keys=False, width=2**30)


def start(plan: LaunchPlan) -> int:
    console.result(submit([PROGRAM, "create", "--filename=-"], render(plan)))
    return 0


def _job_and_service(plan: LaunchPlan, group: Group) -> list[Manifest]:
    name = group.name
    job = _job(plan, group, f"{name}-0.{name}")
    job["template"]["spec"]["subdomain"] = name
    job["backoffLimit"] = plan.profile.max_restarts * group.nodes
    # When one pod fails all do, and all are replaced. Only a mistake is not worth another try.
    job["podFailurePolicy"]["rules"] += [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [Preempted.exit_status]}},
    ]
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
    }
    return [
        _manifest(plan, "v1", "Service", name, service),
        _manifest(plan, "batch/v1", "Job", name, job),
    ]


def _job_set(plan: LaunchPlan, group: Group) -> list[Manifest]:
    name = group.name
    job = _job(plan, group, f"{name}-w-0-0.{name}") | {"backoffLimit": 0}
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "failurePolicy": {
            "maxRestarts": plan.profile.max_restarts,
            "rules": [{"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
        },
        "replicatedJobs": [{"name": "w", "replicas": group.slices, "template": {"spec": job}}],
    }
    manifest = _manifest(plan, "jobset.x-k8s.io/v1alpha2", "JobSet", name, spec)
    if group.slices > 1:  # On GKE a slice is a node pool, and each Job must have one to itself.
        placement = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        manifest["metadata"]["annotations"] = placement
    return [manifest]


def _job(plan: LaunchPlan, group: Group, first_pod: str) -> Manifest:
    profile = plan.profile
    limits = {
        "nvidia.com/gpu": profile.gpus_per_node,
        "google.com/tpu": profile.tpus_per_node,
        "cpu": profile.cpus_per_process,
        "memory": profile.memory_gb and f"{profile.memory_gb}Gi",
        **profile.resources,
    }
    # NCCL needs more shared memory than a container has by default.
    volumes: list[Manifest] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    if profile.volume:
        volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": profile.volume}})
        mounts.append({"name": "data", "mountPath": profile.mount_path})

    def container(name: str, *command: str) -> Manifest:
        return {
            "name": name,
            "image": profile.image,
            "command": list(map(_literal, command)),
            "volumeMounts": [dict(mount) for mount in mounts],
        }

    main = container("meshloop", "meshloop", *group.arguments) | {
        "env": _variables(plan, group, first_pod),
        "resources": {"limits": {name: str(size) for name, size in limits.items() if size}},
    }
    if profile.capabilities:
        main["securityContext"] = {"capabilities": {"add": list(profile.capabilities)}}
    folder = container("job-folder", "mkdir", "-p", plan.folder)
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": profile.grace_seconds,
        "serviceAccountName": profile.service_account,
        "nodeSelector": dict(profile.node_selector),
        "tolerations": [dict(each) for each in profile.tolerations],
        "hostNetwork": profile.host_network,
        "dnsPolicy": profile.host_network and "ClusterFirstWithHostNet",
        "initContainers": [] if files.is_remote(plan.folder) else [folder],
        "containers": [main],
        "volumes": volumes,
    }
    template = {"spec": {key: value for key, value in pod.items() if value}}
    if profile.annotations:
        template["metadata"] = {"annotations": dict(profile.annotations)}
    mistake = {"operator": "In", "values": [UserError.exit_status]}
    return {
        "completionMode": "Indexed",
        "completions": group.nodes,
        "parallelism": group.nodes,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": mistake}]},
        "template": template,
    }


def _variables(plan: LaunchPlan, group: Group, first_pod: str) -> list[Manifest]:
    known = {ADDRESS: f"{first_pod}:{_PORT}", COUNT: str(group.nodes * group.slices)}
    own: list[Manifest] = []
    if group.slices > 1:
        known |= {SLICES: str(group.slices), SLICE_COORDINATOR: first_pod}
        index = {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/job-index']"}
        own = [{"name": SLICE, "valueFrom": {"fieldRef": index}}]
    given = (known | plan.environment).items()
    return [*({"name": name, "value": _literal(value)} for name, value in given), *own]


def _manifest(plan: LaunchPlan, version: str, kind: str, name: str, spec: Manifest) -> Manifest:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,43}[a-z0-9])?", name):
        raise UserError(f"The name {name!r} must be up to 45 lower-case letters, digits or dashes.")
    namespace = {"namespace": plan.profile.namespace} if plan.profile.namespace else {}
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, **namespace},
        "spec": spec,
    }


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")
