"""The `inspect` mode: an experiment's knobs, weights, memory and work, in words."""

import collections
import re
from typing import Any

import jax

from ..backends.base import bytes_on_a_device
from ..checkpoints.reader import Checkpoint
from ..config.experiment import Experiment
from ..core import console, hardware, trees
from ..core.errors import unknown
from ..core.protocols import CountsFlops, Record
from ..job.finder import CheckpointFinder
from ..job.folder import Launch
from ..job.resolve import resolve
from ..kernels import target
from .planning import MemoryPlan, device_count

_LARGE_BYTES = 2**26
_USABLE_MEMORY = 0.9


def inspect(
    experiment: Experiment,
    launch: Launch,
    accelerator: str | None,
    devices: int | None,
    compiles: bool,
) -> Record:
    """Prints the report, and returns its figures. Bytes are for each device."""
    names = list(hardware.ACCELERATORS)
    if accelerator and accelerator.lower() not in names:
        raise unknown("accelerator", accelerator, names, f"They are {', '.join(names)}.")
    finder, before = CheckpointFinder(launch), experiment.knob_values()
    is_named = launch.restore_checkpoint_dir or finder.asked is not None
    checkpoint = finder.choose(False, verify=False)[0] if is_named or finder.steps() else None
    if checkpoint:
        experiment = resolve(experiment, checkpoint, training=False).with_knobs()
        if before.get("dtype") == "auto" and "dtype" not in checkpoint.manifest.overridden:
            experiment.inherit("dtype", "auto")  # Training on would choose it for its own devices.
    knobs = _knobs(experiment, before, checkpoint)
    experiment.skip_downloads()
    with target.use(target.ANY_ACCELERATOR):
        count = device_count(experiment, devices)
        plan = MemoryPlan(experiment, launch.runtime, count, compiles)
        parameters = sum(array.size for array in jax.tree.leaves(plan.session.layout))
        console.result(f"{knobs}\n\n{_weights(plan)}\n")
        placement = "pmap" if experiment.mesh is None else plan.backend.name
        console.result(
            f"{experiment.qualified_name()}: {parameters:,} parameters "
            f"on {count} devices, {placement}"
        )
        facts = {"parameters": parameters, "devices": count, **_memory(plan), **_work(plan)}
        facts["replicated"] = _replicated(plan)
        facts["fits"] = _fits(facts, [accelerator.lower()] if accelerator else names)
        return facts | (_compiled(plan) if compiles else {})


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
    return console.table([["Knob", "Set by", "Value"], *rows])


def _weights(plan: MemoryPlan) -> str:
    alike = collections.defaultdict(list)
    for name, array in trees.flatten(plan.session.layout).items():
        parts = ["+".join(jax.tree.leaves(axes)) or "-" for axes in array.sharding.spec]
        key = re.sub(r"(?<=layer_)\d+", "*", name), str(list(array.shape)), ", ".join(parts)
        alike[key].append(array)
    rows = [
        [name, len(arrays), shape, split or "replicated", _size(bytes_on_a_device(arrays))]
        for (name, shape, split), arrays in alike.items()
    ]
    return console.table([["Weight", "Count", "Shape", "Split over", "On a device"], *rows])


def _memory(plan: MemoryPlan) -> Record:
    parts = plan.training_bytes()
    total = sum(parts.values())
    rows = [
        [
            f"  {name}",
            _size(size),
            f"{size:,} bytes" if name in ("weights", "optimizer") else "estimated",
        ]
        for name, size in parts.items()
    ]
    rows.append(["  total", _size(total), ""])
    if plan.data and "activations" not in parts:
        rows[-1][2] = "without activations, which --compile includes"
    facts = {"bytes": parts | {"total": total}}
    if cache := plan.cache_bytes():
        slots, context, facts["bytes"]["kv_cache"] = cache
        rows.append(
            [
                "  KV cache",
                _size(cache[2]),
                f"in decoding, at most: {slots} slots of {context:,} tokens",
            ]
        )
    console.result(f"\nMemory on each device\n{console.table(rows)}\n")
    return facts


def _work(plan: MemoryPlan) -> Record:
    if not (plan.data and isinstance(plan.model, CountsFlops) and "inputs" in plan.row):
        return {}
    length = plan.row["inputs"].shape[1]
    flops, tokens = plan.model.training_flops(plan.row) / length, plan.data.batch_size * length
    console.result(
        f"Training takes {flops:.4g} operations for each token. A step has {tokens:,} tokens, in "
        f"{plan.microbatches} microbatches of {plan.rows_on_a_device} rows on each device."
    )
    return {"flops_per_token": flops, "flops_per_step": flops * tokens}


def _replicated(plan: MemoryPlan) -> list[str]:
    arrays = trees.flatten(plan.session.layout) if plan.backend.mesh.size > 1 else {}
    large = [
        name
        for name, x in arrays.items()
        if not any(x.sharding.spec) and bytes_on_a_device(x) >= _LARGE_BYTES
    ]
    if large:
        size = _size(bytes_on_a_device([arrays[name] for name in large]))
        console.result(
            f"Replicated on every device, with their optimizer state: {len(large)} large arrays, "
            f"{size} in all: {', '.join(large[:4])}{', ...' * (len(large) > 4)}.\n"
            "An array is split only by a mesh axis, such as fsdp, that divides it."
        )
    return large


def _fits(facts: Record, names: list[str]) -> dict[str, bool]:
    rows, fits = [], {}
    for name in names:
        accelerator = hardware.ACCELERATORS[name]
        room = accelerator.memory * _USABLE_MEMORY
        fits[name] = facts["bytes"]["total"] <= room
        seconds = facts.get("flops_per_step", 0) / (0.4 * accelerator.flops * facts["devices"])
        verdict = "fits" if fits[name] else "does not fit"
        rows.append([name, verdict, _size(room), f"{seconds:.3g} s" if seconds else "-"])
    console.result(
        "\n" + console.table([["On", "It", "Usable memory", "A step at 40% MFU"], *rows])
    )
    return fits


def _compiled(plan: MemoryPlan) -> Record:
    console.say("Compiling the training step ...")
    size, collectives = plan.compile()
    console.result(f"\nCompiled for simulated devices: {_size(size)} on each ({size:,} bytes).")
    rows = [[kind, count, _size(moved)] for kind, (count, moved) in collectives.items()]
    header = ["Collective", "In the program", "Their results on a device"]
    console.result(console.table([header, *rows]) if rows else "It has no collectives.")
    return {"compiled_bytes": size, "collectives": collectives}


def _size(count: float) -> str:
    unit, factor = next(
        pair
        for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
        if count >= pair[1] or pair[1] == 1e3
    )
    return f"{count / factor:,.1f} {unit}"
