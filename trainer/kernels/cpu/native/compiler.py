"""From a routine's name to an object file."""

import importlib
import re
from typing import Any

from llvmlite import binding as llvm

from ..convention import symbol
from ..tiles import Tile
from . import tile


def compile_routine(name: str | Tile, machine: Any) -> tuple[list[str], bytes]:
    """The routines that it calls, and its code."""
    if isinstance(name, Tile):
        return [], machine.emit_object(
            optimized(tile.module(name, symbol(name)), symbol(name), machine)
        )
    module, function = name.split(".")
    compiled = getattr(importlib.import_module(f".{module}", __package__), function).compile()
    text = compiled.inspect_llvm().replace(compiled.native_name, symbol(name))
    # A kernel never raises, so the code through which Numba would tell Python can go.
    text = re.sub(r"(?m)^declare (.* @(Py|numba_)\w+\(.*\)).*", r"define \1 { unreachable }", text)
    needs = re.findall(r"(?m)^declare .* @meshloop\.([\w.]+)\(", text)
    return needs, machine.emit_object(optimized(text, symbol(name), machine))


def optimized(text: str, entry: str, machine: Any) -> Any:
    """Keeps only what `entry` uses, so that nothing refers to Numba or to Python."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != entry:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
