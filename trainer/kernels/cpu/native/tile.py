"""Generates a tile's code. Of all the kernels, only this depends on the instruction set."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..tiles import BFLOAT16, INT8, INT16, MAX_STEPS, ROWS, Tile
from .language import F32, I8, I16, I32, I64, call
from .vectors import repeated

ROW_SCALE = 4 * MAX_STEPS
"""Where the scale of an INT16 row lies in it."""
_HEIGHTS = (ROWS, 4, 3, 2, 1)
_ARGUMENTS = "left row_stride step_stride panel steps out out_stride rows columns adds ahead"


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _Bfloat()


def module(tile: Tile, name: str) -> str:
    """The function writes whole vectors: `columns` is rounded up to 1, 2 or 4 of them. While it
    works, it fetches the bytes that follow the panel, `ahead` of them for each 64 that it reads."""
    code = ir.Module()
    names = _ARGUMENTS.split()
    function = ir.Function(code, ir.FunctionType(I64, [I64] * len(names)), name)
    _Emitter(tile, ir.IRBuilder(function.append_basic_block()), names).emit()
    return str(code)


class _Emitter:
    def __init__(self, tile: Tile, builder: Any, names: list[str]) -> None:
        self.tile, self.builder = tile, builder
        self.given = dict(zip(names, builder.function.args, strict=True))
        self.floats, self.ints = (ir.VectorType(kind, tile.lanes) for kind in (F32, I32))
        self.vector_bytes = tile.lanes * (2 if tile.right == INT8 else 4)
        self.step_bytes = self.vector_bytes * tile.width // tile.lanes

    def emit(self) -> None:
        b, given, lanes = self.builder, self.given, self.tile.lanes
        done = cgutils.alloca_once_value(b, I64(0))
        following = self.place(given["panel"], given["steps"], self.step_bytes)
        self.next_fetch = cgutils.alloca_once_value(b, following)
        again = b.append_basic_block()
        b.branch(again)
        b.position_at_end(again)
        first = b.load(done)
        rest = b.sub(given["rows"], first)
        counts = [n for n in (1, 2, 4) if n * lanes <= self.tile.width]
        for vectors, height in itertools.product(counts, _HEIGHTS):
            fits = b.icmp_signed(">=", rest, I64(height))
            if height == ROWS:  # Seven or eight rows go faster as four and the rest.
                fits = b.or_(*(b.icmp_signed(op, rest, I64(n)) for op, n in (("==", 6), (">", 8))))
            if vectors < counts[-1]:
                fits = b.and_(fits, b.icmp_signed("<=", given["columns"], I64(vectors * lanes)))
            with b.if_then(fits):
                self.block(first, height, vectors)
                b.store(b.add(first, I64(height)), done)
                b.branch(again)
        b.ret(I64(0))

    def block(self, first: Any, height: int, vectors: int) -> None:
        """Float sums go on from those in `out`, so cutting the depth into blocks changes none."""
        b, given, is_whole = self.builder, self.given, self.tile.left == INT16
        numbers = [b.add(first, I64(row)) for row in range(height)]
        rows = [self.place(given["left"], row, given["row_stride"]) for row in numbers]
        cells = list(itertools.product(range(height), range(vectors)))
        sums = {
            c: cgutils.alloca_once_value(b, (self.ints if is_whole else self.floats)(None))
            for c in cells
        }

        def out(row: int, vector: int) -> Any:
            start = self.place(given["out"], numbers[row], given["out_stride"])
            return self.pointer(self.place(start, vector, 4 * self.tile.lanes), self.floats)

        adds = b.icmp_signed("!=", given["adds"], I64(0))
        if not is_whole:
            with b.if_then(adds):
                for cell in cells:
                    b.store(b.load(out(*cell), align=4), sums[cell])
        with self.steps() as step:
            columns = self.place(given["panel"], step, self.step_bytes)
            # A step that is widened takes two turns, one for each of a pair.
            for half in range(self.tile.per_step if self.is_widened else 1):
                if half:  # It reads the step again, since the registers have no room to keep it.
                    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
                right = [
                    self.right(self.place(columns, n, self.vector_bytes), half)
                    for n in range(vectors)
                ]
                for row, start in enumerate(rows):
                    place = self.place(self.place(start, step, given["step_stride"]), half, 4)
                    left = repeated(b, b.load(self.pointer(place, F32), align=1), self.tile.lanes)
                    for vector, column in enumerate(right):
                        cell = sums[row, vector]
                        b.store(self.multiply_add(left, column, b.load(cell)), cell)
        for cell in cells:
            total = b.load(sums[cell])
            if is_whole:
                scale = b.load(self.pointer(self.place(rows[cell[0]], 1, ROW_SCALE), F32))
                total = b.fmul(b.sitofp(total, self.floats), repeated(b, scale, self.tile.lanes))
                total = b.select(adds, b.fadd(total, b.load(out(*cell), align=4)), total)
            b.store(total, out(*cell), align=4)

    @property
    def is_widened(self) -> bool:
        return self.tile.right == BFLOAT16 and self.tile.left != BFLOAT16

    @contextlib.contextmanager
    def steps(self) -> Iterator[Any]:
        b = self.builder
        with cgutils.for_range(b, self.given["steps"]) as loop:
            for _ in range(max(1, self.step_bytes // 64)):
                place = b.load(self.next_fetch)
                hints = map(I32, (0, 2, 1))
                call(b, "llvm.prefetch.p0", ir.VoidType(), self.pointer(place, I8), *hints)
                b.store(b.add(place, self.given["ahead"]), self.next_fetch)
            yield loop.index

    def right(self, address: Any, half: int) -> Any:
        b, pairs = self.builder, functools.partial(ir.VectorType, count=2 * self.tile.lanes)
        if self.tile.right == INT8:
            return b.sext(b.load(self.pointer(address, pairs(I8)), align=1), pairs(I16))
        bits = b.load(self.pointer(address, self.ints), align=1)
        if self.is_widened:
            bits = b.and_(bits, self.ints(-(2**16))) if half else b.shl(bits, self.ints(16))
        return b.bitcast(bits, self.floats)

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        b, lanes = self.builder, self.tile.lanes
        if self.tile.left == INT16:
            name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
            return b.add(total, call(b, name, self.ints, b.bitcast(left, right.type), right))
        if self.tile.left == BFLOAT16:
            pairs = ir.VectorType(_BFLOAT, 2 * lanes)
            operands = total, b.bitcast(left, pairs), b.bitcast(right, pairs)
            return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, *operands)
        return call(b, f"llvm.fma.v{lanes}f32", self.floats, left, right, total)

    def place(self, start: Any, count: Any, stride: Any) -> Any:
        count, stride = (I64(x) if isinstance(x, int) else x for x in (count, stride))
        return self.builder.add(start, self.builder.mul(count, stride))

    def pointer(self, address: Any, kind: Any) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())
