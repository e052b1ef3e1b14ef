"""Imports point toward `core`, and the wheel lists every package."""

import ast
import importlib.util
import tomllib

from support import ROOT

LAYERS = [
    {"core"},
    {"backends", "data", "layers", "checkpoints"},
    {"models"},
    {"tasks", "inference", "hub"},
    {"loops", "launch", "serving"},
    {"registry"},
    {"configs"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = [
    path for top in ("trainer", "registry", "configs") for path in (ROOT / top).rglob("*.py")
]


def area(module):
    return next((part for part in module.split(".") if part in RANK), None)


def test_imports_point_toward_core():
    checked = 0
    for path in SOURCES:
        package = ".".join(("meshloop", *path.relative_to(ROOT).parent.parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                ours, theirs = area(package), area(target)
                assert ours == theirs or RANK[theirs] < RANK[ours], f"{path} imports {target}"
                checked += 1
    assert checked > 100


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(("meshloop", *path.relative_to(ROOT).parent.parts)) for path in SOURCES}
    assert set(listed) == found | {"meshloop"}
