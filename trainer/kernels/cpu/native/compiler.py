"""From a routine's name to an object file."""

import importlib
import re
from typing import Any

from llvmlite import binding as llvm

from .. import library
from ..tiles import Tile
from . import tile


def compile_routine(name: str | Tile, machine: Any) -> tuple[list[str], bytes]:
    """The routines that it calls, and its code."""
    if isinstance(name, Tile):
        return [], assemble(tile.module(name, library.symbol(name)), library.symbol(name), machine)
    module, function = name.split(".")
    compiled = getattr(importlib.import_module(f".{module}", __package__), function).compile()
    text = compiled.inspect_llvm().replace(compiled.native_name, library.symbol(name))
    # A kernel never raises, so the code through which Numba would tell Python can go.
    text = re.sub(r"(?m)^declare (.* @(Py|numba_)\w+\(.*\)).*", r"define \1 { unreachable }", text)
    needs = [other for other in library.loaded() if f"@{library.symbol(other)}(" in text]
    return needs, assemble(text, library.symbol(name), machine)


def assemble(text: str, entry: str, machine: Any) -> bytes:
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
    return machine.emit_object(module)
