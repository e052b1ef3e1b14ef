"""The register tile on which every product runs: its sizes on each CPU, and its kinds of number.

A tile multiplies a few rows by a panel, which is `width` columns stored step by step. A step holds
one element of each column, or two neighbours where they are narrower than float32.
"""

from typing import NamedTuple

ROWS = 6
MAX_STEPS = 256
"""In a panel, so that it stays in the nearest cache and a sum of int8 terms fits in 32 bits."""

# How an operand is packed.
FLOAT32, ROUNDED, BFLOAT16, INT16, INT8 = range(5)
"""`ROUNDED` is float32 with bfloat16's precision. `INT16` has a scale for each row."""


class InstructionSet(NamedTuple):
    """What a tile can use of a CPU."""

    name: str
    lanes: int
    vectors: int
    """Side by side in a tile. The sums then fill three quarters of the registers."""
    features: frozenset[str]

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def has_bfloat16(self) -> bool:
        return "avx512_bf16" in self.features


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
INSTRUCTION_SETS = (
    InstructionSet("avx512_bf16", 16, 4, _AVX512 | {"avx512_bf16"}),
    InstructionSet("avx512", 16, 4, _AVX512),
    InstructionSet("avx2", 8, 2, _AVX2),
)
"""The fastest first."""


class Tile(NamedTuple):
    """A tile's sizes, and the forms in which it takes its operands."""

    lanes: int
    width: int
    left: int
    right: int

    @classmethod
    def of(cls, cpu: InstructionSet, dtype: str, packed: str | None = None) -> Tile:
        """For products in `dtype`, with a right operand that may be `packed` in a narrower one."""
        forms = (ROUNDED, ROUNDED) if dtype == "bfloat16" else (FLOAT32, FLOAT32)
        if packed == "int8":
            forms = INT16, INT8
        elif dtype == "bfloat16" and cpu.has_bfloat16:
            forms = BFLOAT16, BFLOAT16
        elif packed == "bfloat16":
            forms = forms[0], BFLOAT16
        return cls(cpu.lanes, cpu.width, *forms)

    @property
    def per_step(self) -> int:
        return 2 if self.right in (BFLOAT16, INT8) else 1

    def block_depth(self, depth: int) -> int:
        """The depth is cut into equal blocks, each of whole steps."""
        steps = -(-depth // self.per_step)
        return self.per_step * -(-steps // -(-steps // MAX_STEPS))
