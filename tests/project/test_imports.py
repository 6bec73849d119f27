"""Imports point one way: down the tables in docs/architecture.md, and never in a cycle."""

import ast
import graphlib
import importlib.util

import pytest

from tests.models import ROOT

ORDERS = {
    "trt_bisect": [
        *("__main__", "cli", "command", "api", "report", "pipeline", "search", "judge"),
        *("trials", "backends", "loading", "rewrites", "graph", "machine", "tensors", "errors"),
    ],
    "trt_bisect.search": [
        *("check", "locate", "workarounds", "classify", "confirm", "findings", "reduce"),
        *("result", "fault", "oracle", "subgraph", "session"),
    ],
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("trt_bisect/**/*.py")
}


def imported_by(module):
    """Also inside functions, and for type checking."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{each.name}" for each in node.names)
            yield from (name if name in FILES else source for name in names)


IMPORTS = {module: FILES.keys() & imported_by(module) for module in FILES}


@pytest.mark.parametrize("package", ORDERS)
def test_imports_point_down(package):
    parts = {
        module: module.removeprefix(f"{package}.").partition(".")[0]
        for module in FILES
        if module.startswith(f"{package}.")
    }
    assert set(parts.values()) == set(ORDERS[package]), "Give each new part its place in ORDERS."
    rank = {module: ORDERS[package].index(part) for module, part in parts.items()}
    upwards = [(a, b) for a in rank for b in IMPORTS[a] & rank.keys() if rank[b] < rank[a]]
    assert upwards == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_the_saved_script_needs_nothing_from_the_package():
    assert IMPORTS["trt_bisect.report.standalone"] == set()
