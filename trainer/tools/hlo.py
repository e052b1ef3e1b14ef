"""Reads the text of a compiled program: its instructions, in the order in which they run."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

import numpy as np

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "collective-permute",
    "collective-broadcast",
)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.M)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(pred|token|[a-z]+\d+\w*)\[([\d,]*)\]")
_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}


@dataclasses.dataclass(frozen=True)
class Array:
    """The type of one array."""

    code: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.code)
        return math.prod(self.shape) * (int(bits[0]) / 8 if bits else 1)

    @property
    def dtype(self) -> str:
        """By JAX's name."""
        found = re.fullmatch(r"([a-z]+)(\d+)(\w*)", self.code)
        if not found:
            return "bool"
        return f"{_DTYPES[found[1]]}{found[2]}{'_' * bool(found[3])}{found[3]}"


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a program."""

    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str

    @functools.cached_property
    def arrays(self) -> list[Array]:
        found = _ARRAY.findall(self.result)
        return [Array(code, tuple(_numbers(sizes))) for code, sizes in found]

    @property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.arrays)

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found and found[1]

    def numbers(self, name: str) -> list[int]:
        """An attribute that is a list, in the program's syntax or in a backend's JSON."""
        return list(
            map(int, re.findall(r"\d+", self.attribute(name + r'"?[=:][{\[](.*?)[}\]]') or ""))
        )

    @property
    def called(self) -> list[str]:
        """The computations that it runs, but not a fusion's own or a loop's condition."""
        if self.opcode not in ("while", "call", "conditional", "async-start"):
            return []
        names = r"\b(?:body|calls|to_apply|true_computation|false_computation)=%([\w.-]+)"
        branches = self.attribute(r"branch_computations=\{(.*?)\}") or ""
        return re.findall(names, self.attributes) + re.findall(r"%([\w.-]+)", branches)

    @property
    def fused(self) -> str | None:
        """The computation that this kernel is made of, if it is a fusion."""
        is_fusion = self.opcode in ("fusion", "fusion-start")
        return self.attribute(r"calls=%([\w.-]+)") if is_fusion else None

    @property
    def collective(self) -> str | None:
        name = self.opcode.removesuffix("-start")
        return name if name in COLLECTIVES else None

    def group(self, devices: int) -> list[int]:
        """The first group of devices of a collective."""
        if self.collective == "collective-permute":
            return self.numbers("source_target_pairs")[:2]
        text = self.attribute(r"replica_groups=(.*?)(?:, (?!device_ids)[a-z_]+=|$)") or ""
        return _first_group(text) or list(range(devices))


def _numbers(text: str | None) -> list[int]:
    return list(map(int, re.findall(r"\d+", text or "")))


def _first_group(text: str) -> list[int]:
    """Groups are listed, or given as a reshaped range, or as some axes of a mesh."""
    if iota := re.match(r"\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", text):
        groups, sizes, order = map(_numbers, iota.groups())
        ids = np.arange(math.prod(sizes)).reshape(sizes).transpose(order or range(len(sizes)))
        return ids.reshape(groups)[0].tolist()
    if mesh := re.match(r"mesh\[(.*?)\](.*?)\{(.*)\}", text):
        sizes_by_name = {n: int(size) for n, size in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
        ids = np.arange(math.prod(sizes_by_name.values()))
        if placed := re.search(r"\[(.*?)\](?:T\((.*?)\))?", mesh[2]):
            sizes, order = map(_numbers, placed.groups())
            ids = ids.reshape(sizes).transpose(order or range(len(sizes))).ravel()
        offsets = np.zeros(1, int)
        for name, before, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", mesh[3]):
            later = list(sizes_by_name.values())[list(sizes_by_name).index(name) :]
            count = int(size or later[0])
            stride = math.prod(later) // int(before or 1) // count
            offsets = np.add.outer(offsets, stride * np.arange(count)).ravel()
        return ids[offsets].tolist()
    return _numbers(text.partition("}")[0])


class Program:
    """A compiled program's computations, each a map from names to instructions."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        self.entry = ""
        for is_entry, name, body in _COMPUTATION.findall(re.sub(r"/\*index=\d+\*/", "", text)):
            self.entry = name if is_entry else self.entry
            self.computations[name] = {
                own: Instruction(own, result, opcode, re.findall(r"%?([\w.-]+)", operands), rest)
                for own, result, opcode, operands, rest in _INSTRUCTION.findall(body)
            }

    def runs(self, name: str = "", times: int = 1) -> Iterator[tuple[Instruction, str, int]]:
        """Each instruction, its computation, and how often it runs. A loop or a branch that
        depends on the data counts once."""
        name = name or self.entry
        for instruction in self.computations[name].values():
            yield instruction, name, times
            for called in instruction.called:
                yield from self.runs(called, times * (self.turns(instruction, name) or 1))

    def operands(self, instruction: Instruction, computation: str) -> list[Instruction]:
        known = self.computations[computation]
        return [known[name] for name in instruction.operands if name in known]

    def turns(self, each: Instruction, computation: str) -> int | None:
        """How often an instruction runs what it calls. None if that depends on the data."""
        if each.opcode != "while":
            return None if each.opcode == "conditional" else 1
        if known := each.attribute(r'known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # XLA drops the count of a loop that it has pipelined, but its constants still tell.
        index, body = each.attribute(r'"tuple_index":"(\d+)"'), each.called[0]
        condition = each.attribute(r"condition=%([\w.-]+)")
        if not (index and condition):
            return None
        first = self.operands(self.operands(each, computation)[0], computation)[int(index)]
        step = self.operands(self.root(body), body)[int(index)]
        parts = (first, computation), (self.root(condition), condition), (step, body)
        match [self._constants(*part) for part in parts]:
            case [[start], [stop], [stride]]:
                return len(range(start, stop, stride))
        return None

    def root(self, computation: str) -> Instruction:
        return list(self.computations[computation].values())[-1]

    def _constants(self, each: Instruction, computation: str) -> list[int]:
        """The whole numbers that a scalar is computed from."""
        if each.opcode == "constant":
            return _numbers("".join(each.operands))
        if each.opcode == "get-tuple-element":
            return []
        inner = self._constants(self.root(each.fused), each.fused) if each.fused else []
        operands = self.operands(each, computation)
        return inner + [n for operand in operands for n in self._constants(operand, computation)]
