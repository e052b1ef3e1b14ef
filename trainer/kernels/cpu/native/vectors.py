"""A Numba type for 16 floats, with arithmetic. LLVM maps it onto the CPU's own registers.

Loads and stores take the `count` of elements that are left, and touch no more than those.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from .language import F32, FLOAT, I8, I16, I32, I64, INT, NONE, at, call, helper, primitive

LANES = 16
FLOATS, INTS, HALVES = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))
_UPPER_HALF = -(2**16)


class Vector(types.Type):
    """A number turns into one wherever one is wanted."""

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float) else None


VECTOR = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


@lower_cast(types.Float, Vector)
def _from_number(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    return repeated(builder, context.cast(builder, value, kind, FLOAT))


def _define(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def typer(_: Any) -> Any:
        return lambda a, b: VECTOR(VECTOR, VECTOR) if VECTOR in (a, b) else None

    @lower_builtin(operation, Vector, Vector)
    def emit(_: Any, builder: Any, signature: Any, pair: Any) -> Any:
        return getattr(builder, instruction)(*pair, flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def repeated(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _before(builder: Any, count: Any) -> Any:
    bound = repeated(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", INTS(list(range(LANES))), bound)


def _load(builder: Any, kind: Any, address: Any, count: Any) -> Any:
    pointer, name = at(builder, address, kind), f"v{LANES}{kind.element.intrinsic_name}"
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
        with whole:
            first = builder.load(pointer, align=1), builder.block
        with part:
            inputs = pointer, I32(1), _before(builder, count), kind(None)
            second = call(builder, f"llvm.masked.load.{name}.p0", kind, *inputs), builder.block
    value = builder.phi(kind)
    value.add_incoming(*first)
    value.add_incoming(*second)
    return value


def _rounded_bits(builder: Any, x: Any) -> Any:
    """The upper halves are the nearest bfloat16, with ties to even."""
    bits = builder.bitcast(x, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    nearest = builder.add(builder.add(bits, INTS(0x7FFF)), is_odd)
    return builder.select(builder.fcmp_unordered("uno", x, x), INTS(0x7FC00000), nearest)


@primitive(VECTOR(VECTOR))
def vector(builder: Any, x: Any) -> Any:
    return x


@primitive(VECTOR(INT, INT))
def load(builder: Any, address: Any, count: Any) -> Any:
    """The other lanes are zero."""
    return _load(builder, FLOATS, address, count)


@primitive(VECTOR(INT, INT))
def load_bfloat16(builder: Any, address: Any, count: Any) -> Any:
    halves = builder.zext(_load(builder, HALVES, address, count), INTS)
    return builder.bitcast(builder.shl(halves, INTS(16)), FLOATS)


@primitive(VECTOR(INT, INT))
def load_int8(builder: Any, address: Any, count: Any) -> Any:
    return builder.sitofp(_load(builder, ir.VectorType(I8, LANES), address, count), FLOATS)


@primitive(NONE(INT, VECTOR, INT))
def store(builder: Any, address: Any, x: Any, count: Any) -> None:
    pointer = at(builder, address, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
        with whole:
            builder.store(x, pointer, align=1)
        with part:
            inputs = x, pointer, I32(1), _before(builder, count)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *inputs)


@primitive(NONE(INT, VECTOR))
def store_bfloat16(builder: Any, address: Any, x: Any) -> None:
    halves = builder.trunc(builder.lshr(_rounded_bits(builder, x), INTS(16)), HALVES)
    builder.store(halves, at(builder, address, HALVES), align=1)


@primitive(NONE(INT, VECTOR))
def store_int16(builder: Any, address: Any, x: Any) -> None:
    """Adding 1.5 * 2**23 leaves the nearest whole number in the lowest bits."""
    bits = builder.bitcast(builder.fadd(x, FLOATS(1.5 * 2**23)), INTS)
    builder.store(builder.trunc(bits, HALVES), at(builder, address, HALVES), align=1)


@primitive(VECTOR(VECTOR))
def rounded(builder: Any, x: Any) -> Any:
    """To bfloat16's precision."""
    return builder.bitcast(builder.and_(_rounded_bits(builder, x), INTS(_UPPER_HALF)), FLOATS)


@primitive(VECTOR(VECTOR, VECTOR))
def paired(builder: Any, first: Any, second: Any) -> Any:
    """Two bfloat16 in each lane."""
    low = builder.lshr(_rounded_bits(builder, first), INTS(16))
    high = builder.and_(_rounded_bits(builder, second), INTS(_UPPER_HALF))
    return builder.bitcast(builder.or_(low, high), FLOATS)


@primitive(VECTOR(INT, INT, VECTOR, VECTOR))
def between(builder: Any, start: Any, stop: Any, inside: Any, outside: Any) -> Any:
    """`inside` in the lanes from `start` to `stop`."""
    is_inside = builder.and_(builder.not_(_before(builder, start)), _before(builder, stop))
    return builder.select(is_inside, inside, outside)


@primitive(VECTOR(VECTOR, INT, VECTOR, VECTOR))
def where_bits(builder: Any, x: Any, bits: Any, equal: Any, other: Any) -> Any:
    """`equal` in the lanes where `x` was loaded from an int32 that is `bits`."""
    wanted = repeated(builder, builder.trunc(bits, I32))
    return builder.select(builder.icmp_signed("==", builder.bitcast(x, INTS), wanted), equal, other)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def where_below(builder: Any, x: Any, bound: Any, below: Any, other: Any) -> Any:
    """`below` in the lanes where `x` is less than `bound`, or NaN."""
    return builder.select(builder.fcmp_unordered("<", x, bound), below, other)


@primitive(VECTOR(VECTOR, VECTOR))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """`b`, if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _across(builder: Any, combine: Any, x: Any) -> Any:
    for step in (8, 4, 2, 1):
        x = combine(x, builder.shuffle_vector(x, x, INTS([n ^ step for n in range(LANES)])))
    return builder.extract_element(x, I32(0))


@primitive(FLOAT(VECTOR))
def total(builder: Any, x: Any) -> Any:
    return _across(builder, builder.fadd, x)


@primitive(FLOAT(VECTOR))
def largest(builder: Any, x: Any) -> Any:
    return _across(builder, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), x)


@primitive(VECTOR(VECTOR))
def exp(builder: Any, x: Any) -> Any:
    """To float32's precision, for x up to 88. Below -87 it is zero."""

    def fused(a: Any, b: Any, c: Any) -> Any:
        given = (FLOATS(each) if isinstance(each, float) else each for each in (a, b, c))
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *given)

    # x = n * ln 2 + rest. The lowest bits of `shifted` are n, as a float's exponent has it.
    shift = 1.5 * 2**23 + 127
    shifted = fused(x, 1 / math.log(2), shift)
    n = builder.fsub(shifted, FLOATS(shift))
    rest = fused(n, 355 / 512 - math.log(2), fused(n, -355 / 512, x))
    series: Any = 1 / math.factorial(7)
    for power in reversed(range(7)):
        series = fused(series, rest, 1 / math.factorial(power))
    factor = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS(23)), FLOATS)
    is_tiny = builder.fcmp_ordered("<", x, FLOATS(-87.0))
    return builder.select(is_tiny, FLOATS(0.0), builder.fmul(series, factor))


@primitive(NONE(INT, INT, INT, INT))
def transpose(builder: Any, source: Any, stride: Any, target: Any, width: Any) -> None:
    """Turns 16 rows of 4 words into 4 rows of 16, which start `width` bytes apart. Quarters of a
    vector are loaded one by one, so that no shuffle crosses them."""

    def shuffled(a: Any, b: Any, order: Any) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(list(order)))

    def row(number: int) -> Any:
        address = builder.add(source, builder.mul(stride, I64(number)))
        return builder.load(at(builder, address, ir.VectorType(F32, 4)), align=1)

    def quarters(first: int) -> Any:
        low, high = (shuffled(row(first + n), row(first + n + 4), range(8)) for n in (0, 8))
        return shuffled(low, high, range(LANES))

    def zipped(a: Any, b: Any, *order: int) -> Any:
        return shuffled(a, b, [start + n for start in range(0, LANES, 4) for n in order])

    a, b, c, d = map(quarters, range(4))
    for word in range(4):
        half, pair = word // 2 * 2, word % 2 * 2
        ab, cd = (zipped(*x, half, half + 16, half + 1, half + 17) for x in ((a, b), (c, d)))
        address = builder.add(target, builder.mul(width, I64(word)))
        column = zipped(ab, cd, pair, pair + 1, pair + 16, pair + 17)
        builder.store(column, at(builder, address, FLOATS), align=1)


@helper
def load_any(address: int, item_size: int, count: int) -> Any:
    if item_size == 4:
        return load(address, count)
    return load_bfloat16(address, count) if item_size == 2 else load_int8(address, count)


@helper
def copy(target: int, source: int, count: int, factor: Any) -> None:
    for n in range(0, count, LANES):
        store(target + 4 * n, load(source + 4 * n, count - n) * factor, count - n)
