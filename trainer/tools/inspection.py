"""The `inspect` mode: an experiment's knobs, weights, memory and work, in words."""

import collections
import json
import re
from typing import Any

import jax

from ..backends.base import bytes_on_a_device
from ..backends.mesh import mesh_shape
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..config.help import sentence_for
from ..core import console, trees
from ..core.console import format_bytes
from ..core.errors import UserError, unknown
from ..core.hardware import ACCELERATORS, Accelerator
from ..core.protocols import CountsFlops, Record
from ..job.folder import Launch
from ..job.memory import StepPlan
from ..job.resolve import resolve
from ..job.restore import checkpoint_for_report
from ..kernels import target
from . import compiling, topology
from .planning import JobPlan, device_count

_LARGE_BYTES = 2**26
_DEFAULT_ACCELERATOR = "h100"


def inspect(
    experiment: Experiment,
    launch: Launch,
    accelerator: str | None,
    devices: int | None,
    compiles: bool,
    as_json: bool,
) -> Record:
    """Prints the report, and returns its figures. Bytes are for each device."""
    name = (accelerator or _DEFAULT_ACCELERATOR).lower()
    if name not in ACCELERATORS:
        raise unknown("accelerator", name, ACCELERATORS, f"They are {', '.join(ACCELERATORS)}.")
    show: Any = (lambda text: None) if as_json else console.result
    experiment, knobs = _resolved(experiment, launch)
    chip, count = ACCELERATORS[name], device_count(experiment, devices)
    shape = mesh_shape(experiment.mesh or {"data": -1}, count, "planned", "change --num_devices")
    place = topology.abstract(shape, chip)
    if compiles:
        place = topology.to_compile_for(shape, chip if accelerator else None)
    # Even the CPU's compiler builds what the accelerator would have accepted.
    with target.use(target.Target.named(chip)):
        plan = JobPlan(experiment, launch.runtime, place.mesh)
        step = plan.step_within(chip.usable_memory)
        parameters = sum(array.size for array in jax.tree.leaves(plan.session.float_layout))
        placement = "pmap" if experiment.mesh is None else plan.backend.name
        show(f"{knobs}\n\n{_weights(plan)}\n")
        title = f"{experiment.qualified_name()}: {parameters:,} parameters"
        show(f"{title} on {count} devices, {placement}")
        facts = {"parameters": parameters, "devices": count, "accelerator": name}
        facts |= _memory(plan, step, name, show) | _work(plan, step, show)
        facts["replicated"] = _replicated(plan, show)
        facts["fits"] = _fits(plan, facts, [name] if accelerator else list(ACCELERATORS), show)
    if compiles:
        with target.use(place.target):
            facts |= _compiled(plan, step, place, chip, facts, show)
    if as_json:
        console.result(json.dumps(facts))
    return facts


def _resolved(experiment: Experiment, launch: Launch) -> tuple[Experiment, str]:
    """With the knobs of the job's checkpoint, if it has one, and a table of them."""
    checkpoint, before = checkpoint_for_report(launch), experiment.knob_values()
    if checkpoint:
        experiment = resolve(experiment, checkpoint, training=False).with_knobs()
        if before.get("dtype") == "auto" and "dtype" not in checkpoint.manifest.overridden:
            experiment.inherit("dtype", "auto")  # A resumed run would choose it for its devices.
    knobs = _knobs(experiment, before, checkpoint)
    experiment.skip_downloads()
    return experiment, knobs


def _knobs(experiment: Experiment, before: Record, checkpoint: Checkpoint | None) -> str:
    def origin(name: str, value: Any) -> str:
        if name in experiment.overridden():
            return "this command"
        if checkpoint and (value != before[name] or name in checkpoint.manifest.overridden):
            return checkpoint.path.name
        owner = next(base for base in type(experiment).__mro__ if name in vars(base))
        return f"{owner.__module__.rpartition('.')[2]}.{owner.__name__}"

    rows = [
        [name, origin(name, v), repr(v)] for name, v in sorted(experiment.knob_values().items())
    ]
    heading, *lines = console.table([["Knob", "Set by", "Value"], *rows]).splitlines()
    sentences = (sentence_for(type(experiment), row[0]) for row in rows)
    return "\n".join(
        [
            heading,
            *(f"{line}\n    {text}".rstrip() for line, text in zip(lines, sentences, strict=True)),
        ]
    )


def _weights(plan: JobPlan) -> str:
    alike = collections.defaultdict(list)
    for name, array in trees.flatten(plan.session.layout).items():
        parts = ["+".join(jax.tree.leaves(axes)) or "-" for axes in array.sharding.spec]
        key = re.sub(r"(?<=layer_)\d+", "*", name), str(list(array.shape)), ", ".join(parts)
        alike[key].append(array)
    rows = [
        [name, len(arrays), shape, split or "replicated", format_bytes(bytes_on_a_device(arrays))]
        for (name, shape, split), arrays in alike.items()
    ]
    return console.table([["Weight", "Count", "Shape", "Split over", "On a device"], *rows])


def _memory(plan: JobPlan, step: StepPlan, accelerator: str, show: Any) -> Record:
    parts, total = step.memory, step.total
    rows = [
        [
            f"  {name}",
            format_bytes(size),
            f"{size:,} bytes" if name in ("weights", "optimizer") else "estimated",
        ]
        for name, size in parts.items()
    ]
    rows.append(["  total", format_bytes(total), ""])
    if plan.data and "activations" not in parts:
        rows[-1][2] = "without activations, which --compile includes"
    facts = {"bytes": parts | {"total": total}}
    if cache := plan.cache_bytes():
        slots, context, facts["bytes"]["kv_cache"] = cache
        note = f"in decoding, at most: {slots} slots of {context:,} tokens"
        rows.append(["  KV cache", format_bytes(cache[2]), note])
    show(f"\nMemory on each {accelerator}\n{console.table(rows)}\n")
    return facts


def _work(plan: JobPlan, step: StepPlan, show: Any) -> Record:
    facts = {"microbatches": step.microbatches if plan.data else None, "remat": step.remat}
    if not (plan.data and isinstance(plan.model, CountsFlops) and "inputs" in plan.row):
        return facts
    length = plan.row["inputs"].shape[1]
    flops, tokens = plan.model.training_flops(plan.row) / length, plan.data.batch_size * length
    show(
        f"Training takes {flops:.4g} operations for each token. A step has {tokens:,} tokens, in "
        f"{step.microbatches} microbatches of {step.rows} rows on each device, with "
        f"remat={step.remat}."
    )
    return facts | {"flops_per_token": flops, "flops_per_step": flops * tokens}


def _replicated(plan: JobPlan, show: Any) -> list[str]:
    arrays = trees.flatten(plan.session.layout) if plan.backend.mesh.size > 1 else {}
    large = [
        name
        for name, x in arrays.items()
        if not any(x.sharding.spec) and bytes_on_a_device(x) >= _LARGE_BYTES
    ]
    if large:
        size = format_bytes(bytes_on_a_device([arrays[name] for name in large]))
        show(
            f"Replicated on every device, with their optimizer state: {len(large)} large arrays, "
            f"{size} in all: {trees.some(large)}.\n"
            "An array is split only by a mesh axis, such as fsdp, that divides it."
        )
    return large


def _fits(plan: JobPlan, facts: Record, names: list[str], show: Any) -> dict[str, bool]:
    """Each accelerator gets the microbatches and the remat that training would choose for it."""
    rows, fits = [["On", "It", "Takes", "Of", "Microbatches", "Remat", "A step at 40% MFU"]], {}
    for name in names:
        chip = ACCELERATORS[name]
        step = plan.step_within(chip.usable_memory)
        precision = getattr(plan.session.experiment, "matmul_precision", "default")
        is_able = target.Target.named(chip).multiplies(precision)
        fits[name] = is_able and step.total <= chip.usable_memory
        seconds = facts.get("flops_per_step", 0) / (0.4 * chip.flops * facts["devices"])
        row = [name, "fits" if fits[name] else "does not fit" if is_able else f"lacks {precision}"]
        row += [format_bytes(step.total), format_bytes(chip.usable_memory), str(step.microbatches)]
        rows.append([*row, step.remat or "-", f"{seconds:.3g} s" if seconds else "-"])
    show("\n" + console.table(rows))
    return fits


def _compiled(
    plan: JobPlan,
    step: StepPlan,
    place: topology.Topology,
    chip: Accelerator,
    known: Any,
    show: Any,
) -> Record:
    """The compiler's figure for memory overrules the estimate."""
    facts: Record = {"compiler": place.compiler}
    devices, room = known["devices"], chip.usable_memory
    if plan.data:
        console.say("Compiling the training step ...")
        facts |= compiling.measure(plan.traced_training(step), place, chip, devices)
        facts["compiled_bytes"] = facts["peak_bytes"]
        if "least_seconds" in facts and "flops_per_step" in known:
            ideal = known["flops_per_step"] / (chip.flops * devices)
            facts["mfu_bound"] = ideal / sum(facts["least_seconds"].values())
        show("\n" + compiling.report("The training step", facts))
    if traced := plan.traced_decoding(room):
        console.say("Compiling the decoding step ...")
        facts["decode"] = compiling.measure(
            traced, place, None, devices // place.mesh.shape["data"]
        )
        show("\n" + compiling.report("The decoding step", facts["decode"]))
    elif not plan.data:
        raise UserError("--compile needs a training set, or a model that decodes.")
    if place.compiler == chip.platform:
        peak = (facts if plan.data else facts["decode"])["peak_bytes"]
        facts["fits"] = {known["accelerator"]: peak <= room}
        verdict = "fits" if peak <= room else "does not fit"
        show(f"\nAs compiled, it {verdict} in {format_bytes(room)}.")
    return facts
