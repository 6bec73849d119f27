"""Put together the scripts that go into saved folders. They run on Python 3.6, with no trt_bisect.

A script takes names from our modules by `from trt_bisect... import name`. The definitions that it
comes to need are copied into it, so all those modules share one namespace.
"""

import ast
import importlib.resources
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trt_bisect.graph import reachable

# In some releases of Python 3.11, `ast.parse` fails if two threads are in it at once.
_parsing = threading.Lock()


class _Definition(NamedTuple):
    """One statement at the top level of a module, with the comments above it."""

    module: str
    text: str
    names: frozenset[str]
    uses: frozenset[str]


def script(name: str) -> bytes:
    """Give the text of a script as one file, with a section for each module that it draws on."""
    with _parsing:
        return _assembled(name)


def _assembled(name: str) -> bytes:
    main = f"{__name__}.{name}"
    modules = dict(_modules(main, set()))
    definitions = [x for module, source in modules.items() for x in _definitions(module, source)]
    needed = reachable(
        [n for n, x in enumerate(definitions) if x.module == main],
        lambda at: (n for n, x in enumerate(definitions) if x.names & definitions[at].uses),
    )
    kept = [definitions[n] for n in sorted(needed)]
    used = frozenset[str]().union(*(each.uses for each in kept))
    head = modules[main].splitlines(keepends=True)[: ast.parse(modules[main]).body[0].end_lineno]
    parts = ["".join(head), "\n".join(_imports(modules, used))]
    for module, section in itertools.groupby(kept, lambda each: each.module):
        summary = (ast.get_docstring(ast.parse(modules[module])) or "").partition("\n")[0]
        title = "The script itself" if module == main else summary.partition(". ")[0].rstrip(".")
        body = "".join(each.text for each in section).strip()
        parts.append(f"\n\n# ---- {title} ----\n\n{body}")
    return ("\n".join(parts) + "\n").encode()


def _modules(module: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and source of each of our modules that it imports, and last its own."""
    seen.add(module)
    package, _, stem = module.rpartition(".")
    source = importlib.resources.files(package).joinpath(f"{stem}.py").read_text("utf-8")
    for node in ast.parse(source).body:
        if (other := _ours(node)) and other not in seen:
            yield from _modules(other, seen)
    yield module, source


def _ours(node: ast.stmt) -> str | None:
    """Name the module of ours that a statement imports from, if any."""
    module = node.module if isinstance(node, ast.ImportFrom) else None
    return module if module and module.startswith("trt_bisect") else None


def _definitions(module: str, source: str) -> Iterator[_Definition]:
    lines = source.splitlines(keepends=True)
    for before, node in itertools.pairwise(ast.parse(source).body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        stored = (each.id for each in names if isinstance(each.ctx, ast.Store))
        yield _Definition(
            module,
            "".join(lines[before.end_lineno : node.end_lineno]),
            frozenset([node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else stored),
            frozenset(each.id for each in names if isinstance(each.ctx, ast.Load)),
        )


def _imports(modules: dict[str, str], used: frozenset[str]) -> list[str]:
    """Merge the imports of other packages into one block, without those that are not used."""
    plain, named = set[str](), defaultdict[str, set[str]](set)
    for node in (x for source in modules.values() for x in ast.parse(source).body):
        if isinstance(node, ast.Import | ast.ImportFrom) and not _ours(node):
            for alias in (x for x in node.names if (x.asname or x.name).partition(".")[0] in used):
                group = named[str(node.module)] if isinstance(node, ast.ImportFrom) else plain
                group.add(ast.unparse(alias))
    froms = (f"from {module} import {', '.join(sorted(x))}" for module, x in sorted(named.items()))
    return [*(f"import {name}" for name in sorted(plain)), *froms]
