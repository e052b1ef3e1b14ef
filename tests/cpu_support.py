"""Runs the CPU's kernels between pages that may not be touched, on each instruction set."""

import contextlib
import ctypes
import dataclasses
import mmap
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from meshloop.trainer.core.hardware import cpu_features
from meshloop.trainer.kernels import target
from meshloop.trainer.kernels.cpu import convention, library
from meshloop.trainer.kernels.cpu.native import tile
from meshloop.trainer.kernels.cpu.tiles import INSTRUCTION_SETS

GUARD = 16 * mmap.PAGESIZE
_module, _libc = tile.module, ctypes.CDLL(None)


def _lanes(start):
    return "<16 x i32> <" + ", ".join(f"i32 {n}" for n in range(start, 32, 2)) + ">"


# Two instructions as Intel's manual defines them. LLVM itself splits the other wide ones.
EMULATED = {
    "llvm.x86.avx512.pmaddw.d.512": f"""
        define internal <16 x i32> @emulated(<32 x i16> %a, <32 x i16> %b) {{
          %x = sext <32 x i16> %a to <32 x i32>
          %y = sext <32 x i16> %b to <32 x i32>
          %terms = mul <32 x i32> %x, %y
          %even = shufflevector <32 x i32> %terms, <32 x i32> poison, {_lanes(0)}
          %odd = shufflevector <32 x i32> %terms, <32 x i32> poison, {_lanes(1)}
          %sum = add <16 x i32> %even, %odd
          ret <16 x i32> %sum
        }}""",
    "llvm.x86.avx512bf16.dpbf16ps.512": f"""
        define internal <16 x float> @emulated(<16 x float> %c, <32 x bfloat> %a, <32 x bfloat> %b)
        noinline {{
          %x = fpext <32 x bfloat> %a to <32 x float>
          %y = fpext <32 x bfloat> %b to <32 x float>
          %terms = fmul <32 x float> %x, %y
          %even = shufflevector <32 x float> %terms, <32 x float> poison, {_lanes(0)}
          %odd = shufflevector <32 x float> %terms, <32 x float> poison, {_lanes(1)}
          %part = fadd <16 x float> %c, %odd
          %sum = fadd <16 x float> %part, %even
          ret <16 x float> %sum
        }}""",
}


def _emulating(kind, name):
    text = _module(kind, name)
    for instruction, definition in EMULATED.items():
        needed = "avx512_bf16" if "bf16" in instruction else "avx512bw"
        if instruction in text and needed not in cpu_features():
            text = re.sub(rf"declare .*{instruction}.*", "", text)
            text = text.replace(instruction, "emulated") + definition
    return text


def _guarded(array, at_the_end):
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, GUARD + room):
        assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + start), GUARD, 0)
    start = GUARD + (room - array.nbytes) * at_the_end
    placed = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def _run(results, aliases, operands, at_the_end):
    given = [_guarded(np.asarray(x), at_the_end) for x in operands]
    made = [_guarded(np.full(x.shape, np.nan, x.dtype), at_the_end) for x in results]
    for operand, result in aliases.items():
        made[result] = given[operand]
    buffers = [convention._Buffer(data=x.ctypes.data) for x in (*given, *made)]
    addresses = np.array([ctypes.addressof(buffer) for buffer in buffers])
    frame = convention._Frame()
    frame.args.args, frame.rets.rets = addresses.ctypes.data, addresses[len(given) :].ctypes.data
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address_of("threads.handle"))(
        ctypes.addressof(frame)
    )
    for number in set(range(len(given))) - aliases.keys():
        assert given[number].tobytes() == np.asarray(operands[number]).tobytes()
    return [np.array(x) for x in made]


def _guarded_call(name, results, input_output_aliases, **_):
    def twice(*operands):
        first, second = (_run(results, input_output_aliases, operands, end) for end in (0, 1))
        assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
        return first

    return lambda *operands: jax.pure_callback(twice, results, *map(jnp.asarray, operands))


@contextlib.contextmanager
def guarded(instruction_set):
    """A kernel that reads or writes outside a buffer ends the process. Results start as NaN."""
    chosen = dataclasses.replace(target.current(), instruction_set=instruction_set)
    with (
        target.use(chosen),
        mock.patch.object(tile, "module", _emulating),
        mock.patch.object(jax.ffi, "ffi_call", _guarded_call),
    ):
        yield


def assert_as_the_reference(function, *inputs, tolerance, gradients=True):
    """On every instruction set. Errors count against the largest element of each result."""

    def results():
        def run(*inputs):
            if not gradients:
                return function(*inputs)
            value, pull_back = jax.vjp(function, *inputs)
            return value, pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

        lowered = jax.jit(run).lower(*inputs)
        return "callback" in lowered.as_text(), jax.tree.leaves(lowered.compile()(*inputs))

    with target.use(target.current().portable()):
        _, expected = results()
    for instruction_set in INSTRUCTION_SETS:
        with guarded(instruction_set):
            used_a_kernel, found = results()
        assert used_a_kernel
        for ours, theirs in zip(found, expected, strict=True):
            ours, theirs = np.float32(ours), np.float32(theirs)
            limit = tolerance * max(np.abs(np.nan_to_num(theirs)).max(), 0.1)
            np.testing.assert_allclose(ours, theirs, atol=limit, err_msg=instruction_set.name)
