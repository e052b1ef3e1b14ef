"""How the CPU's kernels are compiled, cached and run on threads."""

import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from meshloop.trainer.core import console
from meshloop.trainer.kernels import target
from meshloop.trainer.kernels.cpu import convention, library
from meshloop.trainer.kernels.cpu.native import compiler, tile
from meshloop.trainer.kernels.cpu.tiles import INSTRUCTION_SETS, Tile
from support import ROOT, Tiny, arrays, assert_same_state, finish, losses, start

import meshloop

pytestmark = pytest.mark.skipif(not target.current().instruction_set, reason="no kernels here")

PROGRAM = """
import pathlib, sys, time, numpy as np
from meshloop.trainer.kernels import activations
from meshloop.trainer.kernels.cpu import library

library.use_cache(pathlib.Path("kernels"))
x = np.full(10**5, 50, np.float32)
assert (activations.activate("silu", x) == x).all()
print("compiled" if "numba" in sys.modules else "loaded")

def is_awake(task):
    return task.name != str(library.os.getpid()) and ") R" in (task / "stat").read_text()

while any(map(is_awake, pathlib.Path("/proc/self/task").iterdir())):
    time.sleep(0.01)
"""


def outcomes(count=1):
    """A process ends only once all its other threads sleep."""
    pathlib.Path("kernels").mkdir(exist_ok=True)
    options = {
        "env": os.environ | {"PYTHONPATH": str(ROOT)},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM], **options) for _ in range(count)]
    return [finish(process, timeout=120).strip() for process in processes]


def test_a_damaged_foreign_or_unwritable_cache_costs_only_a_compile():
    assert "compiled" in outcomes(2)
    assert outcomes() == ["loaded"]
    activation, handle, work = sorted(pathlib.Path("kernels").glob("*-" + "?" * 16))
    content = {path: path.read_bytes() for path in (activation, handle, work)}
    activation.write_bytes(content[handle])
    handle.write_bytes(content[handle][:-9])
    work.unlink()
    pathlib.Path(f"{work}.lock").unlink(missing_ok=True)
    for path in (work, pathlib.Path(f"{work}.lock")):
        path.mkdir()  # Root may write to any file, but not over a folder.
    assert outcomes() == ["compiled"]
    assert library._read(activation) and library._read(handle)


@pytest.mark.extended
def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    knobs = "seq_len=200", "model_dim=128", "num_experts=4", "num_train_steps=2"
    runs = []
    for threads in "17":
        monkeypatch.setenv("PYTHON_CPU_COUNT", threads)
        runs.append(
            start("--model=Tiny", f"--job_log_dir={threads}", *(f"--fdl.{k}" for k in knobs))
        )
    for process in runs:
        finish(process)
    assert_same_state(arrays("1", 2), arrays("7", 2))


def test_the_references_give_the_same_curve():
    try:
        meshloop.train_and_evaluate(Tiny, "references", runtime={"cpu_kernels": False})
        assert not target.current().instruction_set
    finally:
        meshloop.train_and_evaluate(Tiny, "kernels")
    assert target.current().instruction_set
    np.testing.assert_allclose(losses("kernels"), losses("references"), rtol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "instruction_set", "dtype", "packed", "instruction"),
    [
        ("znver5", 0, "bfloat16", None, "vdpbf16ps"),
        ("sapphirerapids", 0, "bfloat16", "bfloat16", "vdpbf16ps"),
        ("skylake-avx512", 1, "float32", "int8", "vpmaddwd"),
        ("skylake-avx512", 1, "float32", "bfloat16", "vfmadd"),
        ("haswell", 2, "float32", None, "vfmadd"),
    ],
)
def test_a_tile_compiles_for_other_cpus_with_its_sums_in_registers(
    cpu, instruction_set, dtype, packed, instruction
):
    kind, machine = Tile.of(INSTRUCTION_SETS[instruction_set], dtype, packed), library.machine(cpu)
    module = compiler.optimized(tile.module(kind, "entry"), "entry", machine)
    loops = [block for block in machine.emit_assembly(module).split(".LBB") if "prefetch" in block]
    largest = max(loops, key=lambda loop: loop.count(instruction))
    assert largest.count(instruction) >= 6 * kind.width // kind.lanes
    assert ("zmm" if kind.lanes == 16 else "ymm") in largest
    assert not [line for line in largest.splitlines() if "mm" in line and "(%rsp)" in line]


def test_another_calling_convention_gets_the_reference_and_one_line(monkeypatch, capsys):
    header = convention._header().replace("XLA_FFI_Args args;", "int flags; XLA_FFI_Args args;")
    monkeypatch.setattr(convention, "_header", lambda: header)
    monkeypatch.setattr(target, "_instruction_set", target._instruction_set.__wrapped__)
    console.say_once.cache_clear()
    assert [target.Target.of(device).instruction_set for device in jax.devices()] == [None] * 4
    [line] = capsys.readouterr().err.splitlines()
    assert "this JAX calls foreign functions in another way" in line
