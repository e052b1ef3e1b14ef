"""A compiled program's kernels and traffic, and the least time that a GPU could take for it.

Kernels run one after another, each as long as its arithmetic or its memory traffic takes at the
published rate, whichever is longer. Collectives run beside them, one at a time, from their start
in the compiler's schedule; the kernels wait where the schedule asks for the result.
"""

import collections
import functools
import math
from typing import Any

from ..core.hardware import Accelerator
from ..core.protocols import Record
from .hlo import Instruction, Program
from .topology import GPUS_IN_A_NODE

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"partition-id", "replica-id", "opt-barrier", "add-dependency"}
_READS_A_PART = {"dynamic-slice", "slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}
_LARGE_BYTES = 2**24


def contents(program: Program, devices: int) -> Record:
    """What one device runs and sends in a step."""
    calls, kinds = collections.Counter[str](), collections.defaultdict[str, list[int]](list)
    sent, large = collections.Counter[str](), collections.Counter[str]()
    branches = 0
    for instruction, computation, times in program.runs():
        branches += times * (program.turns(instruction, computation) is None)
        if instruction.opcode == "custom-call":
            calls[_target(instruction)] += times
        if instruction.collective:
            parts = _sent(program, instruction, computation, devices)
            kinds[instruction.collective] += [int(sum(size for _, size in parts))] * times
            for dtype, size in parts:
                sent[dtype] += int(times * size)
                large[dtype] += int(times * size * (size >= _LARGE_BYTES))
    return {
        "custom_calls": dict(calls),
        "collectives": {kind: (len(sizes), sum(sizes)) for kind, sizes in sorted(kinds.items())},
        "collective_bytes": dict(sent),
        "large_collective_bytes": dict(+large),
        "data_dependent_branches": branches,
    }


def least_seconds(program: Program, gpu: Accelerator, devices: int, used: float) -> Record:
    """A step's least time, split into what arithmetic, memory and collectives each account for.
    `used` is the share of the experts' buffers that holds tokens."""

    @functools.cache
    def run(name: str) -> Any:
        spent: Any = collections.Counter()
        ready, network_free = dict[str, float](), 0.0
        for each in program.computations[name].values():
            now = spent.total()
            if each.opcode.endswith("-done"):
                spent["collectives"] += max(0, ready.get(each.operands[0], 0) - now)
            elif each.collective or (each.opcode == "async-start" and run(each.called[0])):
                inner = run(each.called[0]).total() if each.called else travel(each, name)
                network_free = ready[each.name] = max(now, network_free) + inner
                if not each.opcode.endswith("-start") or '"is_sync":true' in each.attributes:
                    spent["collectives"] += network_free - now
            elif each.called:
                for part, seconds in max(map(run, each.called), key=lambda c: c.total()).items():
                    spent[part] += seconds * (program.turns(each, name) or 1)
            elif each.opcode not in _FREE:
                arithmetic = _flops(program, each, name, used) / gpu.flops
                memory = _traffic(program, each, name) / gpu.bandwidth
                spent.update(arithmetic=arithmetic, memory=max(0, memory - arithmetic))
        return spent

    def travel(each: Instruction, name: str) -> float:
        """A ring enters each node once, and can use the network card of each member there."""
        group, size = each.group(devices), sum(n for _, n in _sent(program, each, name, devices))
        near = sum(n // GPUS_IN_A_NODE == group[0] // GPUS_IN_A_NODE for n in group)
        if near == len(group):
            return size / gpu.link
        cards = 1 if each.collective in ("all-to-all", "collective-permute") else near
        return size / min(gpu.link, cards * gpu.network)

    return {part: run(program.entry)[part] for part in ("arithmetic", "memory", "collectives")}


def _target(call: Instruction) -> str:
    return call.attribute(r'custom_call_target="(.*?)"') or ""


def _sent(program: Program, each: Instruction, name: str, devices: int) -> list[tuple[str, float]]:
    """For each operand, its dtype and the bytes that one device sends around a ring."""
    count = len(each.group(devices))
    factors = {"all-gather": count - 1, "all-reduce": 2 * (count - 1) / count}
    factors |= dict.fromkeys(("reduce-scatter", "all-to-all"), (count - 1) / count)
    arrays = [array for operand in program.operands(each, name) for array in operand.arrays]
    return [(array.dtype, array.bytes * factors.get(each.collective or "", 1)) for array in arrays]


def _flops(program: Program, each: Instruction, name: str, used: float) -> float:
    """Of matmuls alone, as bfloat16 FLOPs: 8-bit ones count half, and float32 ones far more."""
    if inner := each.fused:
        return sum(_flops(program, x, inner, used) for x in program.computations[inner].values())
    target = _target(each) if each.opcode == "custom-call" else ""
    if not (target or each.opcode == "dot"):
        return 0
    operands = [operand.arrays[0] for operand in program.operands(each, name) if operand.arrays]
    if each.opcode == "dot" or target.startswith("__cublas"):
        summed = each.numbers("lhs_contracting_dim(?:s|ensions)")
        depth = math.prod(operands[0].shape[axis] for axis in summed)
        cost = {"f32": 15, "bf16": 1, "f16": 1}.get(operands[0].code, 0.5)
        return 2 * math.prod(each.arrays[0].shape) * depth * cost
    if target.startswith("__cudnn$fmha"):
        (_, queries, _, _), (_, keys, _, _) = operands[0].shape, operands[1].shape
        seen = keys - (queries - 1) / 2 if '"mask_type":"CAUSAL"' in each.attributes else keys
        seen = min(seen, int(each.attribute(r'"sliding_window_length":(\d+)') or 0) or seen)
        return 2 * math.prod(operands[0].shape) * seen * (5 if "Backward" in target else 2)
    if target.startswith("mosaic_gpu"):  # A grouped matmul, or its weights' gradient.
        arrays = [x for x in (*operands, each.arrays[0]) if len(x.shape) > 1]
        rows, stack = (next(x.shape for x in arrays if len(x.shape) == n) for n in (2, 3))
        return 2 * rows[0] * stack[1] * stack[2] * used
    return 0


def _traffic(program: Program, each: Instruction, name: str) -> float:
    """The bytes that a kernel reads and writes, counting only the part of a slice or an update."""
    operands, inner = program.operands(each, name), each.fused
    if inner is None:
        if each.opcode in _READS_A_PART:
            return 2 * each.bytes
        if each.opcode in _WRITES_A_PART:
            return 2 * operands[_WRITES_A_PART[each.opcode]].bytes
        # A library call's last result is its scratch space.
        written = each.arrays[:-1] if _target(each).startswith("__cu") else each.arrays
        return sum(x.bytes for x in operands) + sum(x.bytes for x in written)
    body = program.computations[inner]
    users = collections.defaultdict(list)
    for instruction in body.values():
        for operand in instruction.operands:
            users[operand].append(instruction)

    @functools.cache
    def share(name: str) -> float:
        """The fraction of a value's elements that the result needs."""

        def by(user: Instruction) -> float:
            is_first = user.operands[0] == name
            if is_first and user.opcode in _WRITES_A_PART:
                return 0
            if is_first and user.opcode in _READS_A_PART:
                return share(user.name) * user.bytes / body[name].bytes
            return share(user.name) if user.opcode in ("bitcast", "convert") else 1

        return min(1, sum(map(by, users[name]))) if users[name] else 1

    def write(value: Instruction) -> float:
        parts, place = program.operands(value, inner), _WRITES_A_PART.get(value.opcode)
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(write, parts))
        return parts[place].bytes if place else value.bytes

    parameters = (x for x in body.values() if x.opcode == "parameter" and users[x.name])
    return sum(x.bytes * share(x.name) for x in parameters) + write(program.root(inner))
