"""Imports point one way: down the tables in docs/architecture.md, and never in a cycle."""

import ast
import graphlib
import importlib.util
import sys

import pytest

from tests.models import ROOT
from trt_bisect.report.scripts import script

ORDERS = {
    "trt_bisect": [
        *("__main__", "cli", "command", "api", "probing", "wiring", "recording", "pytorch"),
        *("report", "conversion", "pipeline", "search"),
        *("judge", "trials", "backends", "loading", "rewrites", "graph", "portable"),
        *("machine", "prose", "tensors", "errors"),
    ],
    "trt_bisect.search": [
        *("accuracy", "workarounds", "find", "check", "locate", "reduce", "trace"),
        *("classify", "confirm", "findings", "cut", "minimise"),
        *("result", "remedy", "fault", "oracle", "subgraph", "session"),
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


def test_no_step_holds_one_of_pythons_locks_while_it_waits():
    """`cached_property` does up to 3.11, and the strand that asked next would block all others."""
    steps = (x for x in FILES if x.startswith(("trt_bisect.search.", "trt_bisect.judge.")))
    assert [x for x in steps if "cached_property" in FILES[x].read_text()] == [
        "trt_bisect.search.result"  # It runs nothing.
    ]


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


@pytest.mark.parametrize("name", ["reproduce", "run_parts", "run_with"])
def test_the_saved_scripts_need_nothing_from_the_package(name):
    nodes = list(ast.walk(ast.parse(script(name))))
    sources = [each.module for each in nodes if isinstance(each, ast.ImportFrom)]
    sources += [x.name for each in nodes if isinstance(each, ast.Import) for x in each.names]
    assert {each.partition(".")[0] for each in sources} - sys.stdlib_module_names <= {"numpy"}
