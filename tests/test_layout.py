"""The shape of the code: imports, packages, docstrings, and the built-in experiments' configs."""

import ast
import graphlib
import importlib.util
import os
import re
import tomllib

import pytest
from fiddle import printing
from hub_support import write_model
from meshloop.registry import registered
from support import ROOT

import meshloop

LAYERS = [
    {"core"},
    {"config"},
    {"distributed", "kernels", "data", "checkpoints"},
    {"backends", "layers"},
    {"models"},
    {"tasks", "inference", "hub"},
    {"job", "launch", "serving"},
    {"loops"},
    {"tools"},
    {"registry"},
    {"configs"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = [
    path for top in ("trainer", "registry", "configs") for path in (ROOT / top).rglob("*.py")
]
MODULES = {
    ".".join(("meshloop", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in SOURCES
}
REPEATED = re.compile(r"<\[unset|sources\[|^(vocab_size|seq_len)\W.*\..* = ")
"""Defaults, and configs that stand elsewhere in a snapshot too."""
BUILT_IN = [name for name in registered() if name.split(".")[0] in ("lm", "hf", "vision")]


def area(module):
    return next((part for part in module.split(".") if part in RANK), None)


def imports_of(module):
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{base}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else base


def test_imports_point_toward_core_and_form_no_cycle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert sum(map(len, graph.values())) > 100
    for module, targets in graph.items():
        for target in targets:
            ours, theirs = area(module), area(target)
            assert ours == theirs or RANK[theirs] < RANK[ours], f"{module} imports {target}"
    graphlib.TopologicalSorter(graph).prepare()


def test_only_kernels_ask_about_hardware():
    asks = re.compile(r"\btarget\.|\bhardware\b\.|default_backend|optimization_barrier")
    inside = [
        path for module, path in MODULES.items() if area(module) in ("layers", "models", "tasks")
    ]
    assert inside and not [path for path in inside if asks.search(path.read_text())]


def test_every_public_class_has_a_docstring():
    bare = [
        f"{path.name}: {node.name}"
        for path in [*SOURCES, *(ROOT / "meshloop").glob("*.py")]
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert not bare


def test_dir_lists_the_api():
    assert {"Decoder", "Hook", "layers", "register_family", "__version__"} <= set(dir(meshloop))
    assert all(getattr(meshloop, name) for name in dir(meshloop))


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(("meshloop", *path.relative_to(ROOT).parent.parts)) for path in SOURCES}
    assert set(listed) == found | {"meshloop"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_experiments_config_equals_its_snapshot(name):
    """UPDATE_SNAPSHOTS=1 writes them anew."""
    knobs = {"pretrained": write_model()} if name.startswith("hf.") else {}
    experiment = meshloop.get_model(name)(**knobs)
    task = experiment.task()
    if blocks := getattr(getattr(task.model, "config", None), "blocks", None):
        assert blocks == [blocks[0]] * experiment.arch.num_layers
        task.model.config.blocks = blocks[:1]
    configs = {"task": task} | {f"{data.name}": data for data in experiment.datasets()}
    lines = [f"{knob} = {value!r}" for knob, value in experiment.knob_values().items()]
    for role, config in configs.items():
        flat = printing.as_str_flattened(config, include_types=False).splitlines()
        lines += [f"{role}.{line}" for line in flat if not REPEATED.search(line)]
    text = "\n".join(lines).replace(os.getcwd(), ".") + "\n"
    path = ROOT / "tests/snapshots" / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()
