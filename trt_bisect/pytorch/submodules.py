"""Find the submodule that the export gives the right inputs, and that then differs."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from trt_bisect.graph import Graph
from trt_bisect.graph.sources import is_within, module_of
from trt_bisect.judge.difference import relative_gap
from trt_bisect.pytorch.calls import as_numpy, constants, leaves, run, torch
from trt_bisect.pytorch.exporting import Exported
from trt_bisect.tensors import Array, Tensors, widened

# A submodule may magnify a small error in what it gets, so that must be much nearer.
_STRICTER = 0.1


class _Call(NamedTuple):
    module: str
    number: int
    """Among that module's calls."""
    reads: list[Array]
    constants: dict[str, Any]
    writes: Array
    """The first of its outputs."""


class Trace:
    """One set of inputs, on both sides. `near` is a relative gap that counts as none."""

    def __init__(
        self, exported: Exported, tensors: Mapping[str, Any], graph: Graph, values: Tensors
    ) -> None:
        self.calls = _calls(exported, tensors)
        self._graph, self._values = graph, values
        self._modules = list(map(module_of, graph.nodes))

    def has_nodes(self, call: _Call) -> bool:
        return bool(self._nodes(call))

    def gives_the_same(self, call: _Call, near: float) -> bool:
        written = [name for n in self._nodes(call) for name in self._graph.writes[n]]
        return self._has(written or self._values, call.writes, near)

    def gets_the_same(self, call: _Call, near: float) -> bool:
        """An input may have been folded away, but not all of them."""
        nodes, graph = self._nodes(call), self._graph
        read = {x for n in nodes for x in graph.reads[n] if graph.producer.get(x) not in nodes}
        names = read & self._values.keys() if nodes else self._values.keys()
        sizes = {self._values[name].size for name in names}
        kept = [array for array in call.reads if array.size in sizes]
        return bool(kept) and all(self._has(names, array, near) for array in kept)

    def _nodes(self, call: _Call) -> set[int]:
        return {n for n, module in enumerate(self._modules) if is_within(module, call.module)}

    def _has(self, names: Iterable[str], array: Array, near: float) -> bool:
        others = (self._values[name] for name in names if name in self._values)
        return any(x.size == array.size and relative_gap(array, x.ravel()) <= near for x in others)


def first_to_differ(wrong: Trace, right: Trace | None, near: float) -> str | None:
    """`right` has the example inputs, if the export agrees on those."""
    usual = {call[:2]: call for call in right.calls} if right else {}
    for place, call in enumerate(wrong.calls):
        if wrong.gives_the_same(call, near) or not wrong.gets_the_same(call, near * _STRICTER):
            continue
        later = wrong.calls[place + 1 :]
        if right:
            is_sure = _is_exported_whole(right, usual.get(call[:2]), call, near)
        else:  # An exporter may merge it with the next, as a convolution with its BatchNorm.
            readers = (x for x in later if any(_is_equal(call.writes, y) for y in x.reads))
            is_sure = wrong.has_nodes(call) and _first_differs(wrong, readers, near)
        holders = (x for x in later if is_within(call.module, x.module))
        if is_sure and _first_differs(wrong, holders, near):
            return call.module
    return None


def _is_exported_whole(right: Trace, usual: _Call | None, call: _Call, near: float) -> bool:
    """Not so where its caller took another branch, or gave it another number."""
    if usual is None or usual.constants != call.constants:
        return False
    if right.has_nodes(usual):
        return right.gives_the_same(usual, near)
    return any(_is_equal(usual.writes, array) for array in usual.reads)


def _first_differs(trace: Trace, calls: Iterator[_Call], near: float) -> bool:
    call = next(calls, None)
    return call is None or not trace.gives_the_same(call, near)


def _is_equal(one: Array, other: Array) -> bool:
    return one.size == other.size and not relative_gap(one, other)


def _calls(exported: Exported, tensors: Mapping[str, Any]) -> list[_Call]:
    """Of each submodule, in the order in which they end."""
    calls: list[_Call] = []
    begun: list[tuple[list[Array], dict[str, Any]]] = []
    counts: Counter[str] = Counter()
    names = {module: name for name, module in exported.module.named_modules() if name}

    def before(_: Any, arguments: Any, keywords: Any) -> None:  # It may change them in place.
        begun.append((list(_arrays((arguments, keywords))), constants((arguments, keywords))))

    def after(module: Any, _: Any, result: Any) -> None:
        given, name = begun.pop(), names[module]
        counts[name] += 1
        if (first := next(_arrays(result), None)) is not None:
            calls.append(_Call(name, counts[name], *given, first))

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch().jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        run(exported.flat, tensors)
    return calls


def _arrays(value: Any) -> Iterator[Array]:
    for _, tensor in leaves(value, ""):
        with contextlib.suppress(TypeError, RuntimeError):  # Sparse, nested or quantised.
            yield widened({"": as_numpy(tensor)})[""].ravel()
