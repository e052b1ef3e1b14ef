"""What kernels need beyond Numba's Python: raw memory, atomics, and calls between routines."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..convention import symbol

I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType()
INT, FLOAT, NONE = types.int64, types.float32, types.void
OPTIONS: Any = {"error_model": "numpy", "_nrt": False}

_WITHOUT_WRAPPERS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper: Any = numba.njit(forceinline=True, **_WITHOUT_WRAPPERS, **OPTIONS)
"""Decorates a function that is compiled into each place that calls it."""


def primitive(signature: Any) -> Callable[[Any], Any]:
    """Decorates a function that emits instructions: `emit(builder, *arguments)`."""

    def define(emit: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == NONE else result

        return intrinsic(functools.wraps(emit)(lambda *_: (signature, generate)))

    return define


def at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **flags)


def numba_type(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        fields = typing.get_type_hints(hint).values()
        return types.BaseTuple.from_types([numba_type(field) for field in fields], hint)
    return {float: FLOAT, None: NONE}.get(hint, INT)


def routine(function: Any) -> Any:
    """Decorates a function that is compiled and cached once, and linked to its callers by name."""
    *arguments, result = map(numba_type, inspect.get_annotations(function).values())
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    @functools.wraps(function, assigned=("__name__",))
    def emit(builder: Any, *values: Any) -> Any:
        if not binding.address_of_symbol(symbol(name)):  # For Numba's own copy, which never runs.
            binding.add_symbol(symbol(name), 1)
        return call(builder, symbol(name), I64, *values)

    first = inspect.Parameter("builder", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *inspect.signature(function).parameters.values()]
    emit.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    linked = primitive(result(*arguments))(emit)
    linked.compile = lambda: numba.cfunc(result(*arguments), **OPTIONS)(function)
    return linked


def reader(record: Any) -> Any:
    """A function from an address to a named tuple, whose fields lie there a word apart."""
    kind = numba_type(record)

    def typed(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            offsets = iter(range(0, 2**10, 8))

            def read(kind: Any) -> Any:
                if hasattr(kind, "fields"):
                    return context.make_tuple(builder, kind, [read(part) for part in kind])
                address = builder.add(arguments[0], I64(next(offsets)))
                return builder.load(at(builder, address, context.get_value_type(kind)))

            return read(kind)

        return kind(INT), generate

    return intrinsic(typed)


def _invoke(_: Any, function: Any, arguments: Any) -> Any:
    """Calls a C function of whole numbers, given by its name or its address."""
    if isinstance(function, types.UnicodeType):
        return None  # Numba then tries again with the name as a constant.
    is_named = isinstance(function, types.StringLiteral)

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        parts = zip(cgutils.unpack_tuple(builder, given[1]), arguments, strict=True)
        values = [context.cast(builder, value, kind, INT) for value, kind in parts]
        if is_named:
            return call(builder, function.literal_value, I64, *values)
        return builder.call(
            at(builder, given[0], ir.FunctionType(I64, [I64] * len(values))), values
        )

    return INT(function, arguments), generate


invoke: Any = intrinsic(_invoke)


@primitive(INT(INT))
def word_at(builder: Any, address: Any) -> Any:
    return builder.load_atomic(at(builder, address, I64), "acquire", 8)


@primitive(NONE(INT, INT))
def set_word(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, at(builder, address, I64), "release", 8)


@primitive(INT(INT, INT))
def add_to_word(builder: Any, address: Any, amount: Any) -> Any:
    """Atomically. Returns the word as it was."""
    return builder.atomic_rmw("add", at(builder, address, I64), amount, "seq_cst")


@primitive(INT(INT))
def int32_at(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(at(builder, address, I32)), I64)


@primitive(FLOAT(INT))
def float_at(builder: Any, address: Any) -> Any:
    return builder.load(at(builder, address, F32))


@primitive(NONE(INT, FLOAT))
def set_float(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, at(builder, address, F32))


@primitive(NONE(INT))
def prefetch(builder: Any, address: Any) -> None:
    """Only a hint, so the address may be any."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at(builder, address, I8), *map(I32, (0, 2, 1)))


@primitive(INT())
def cycles(builder: Any) -> Any:
    """The time, for a thread that waits in a loop."""
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return call(builder, "llvm.readcyclecounter", I64)


@primitive(INT(INT))
def swap_float_mode(builder: Any, mode: Any) -> Any:
    """Sets this thread's MXCSR register, and returns what it was."""
    old, new = (cgutils.alloca_once(builder, I32) for _ in range(2))
    builder.store(builder.trunc(mode, I32), new)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), old)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), new)
    return builder.zext(builder.load(old), I64)


@primitive(INT())
def shared_memory(builder: Any) -> Any:
    """The address that `SHARED_AT` counts from."""
    name = symbol("shared")
    variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, I64, name)
    return builder.ptrtoint(variable, I64)
