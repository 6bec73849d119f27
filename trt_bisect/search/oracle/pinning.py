"""Judge each node of a marked trial, with its operands pinned to the target's own values."""

from collections.abc import Container, Set

from trt_bisect.graph import Graph, edit, reachable
from trt_bisect.judge import Difference, OwnErrors
from trt_bisect.judge.error_bound import rounding
from trt_bisect.search.oracle.oracle import Oracle
from trt_bisect.search.oracle.trials import Trial
from trt_bisect.tensors import Tensors, is_float

_COPYING = ("Expand", "Flatten", "Identity", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")


def own_errors(
    oracle: Oracle, marked: Trial, known_faulty: Container[str] = ()
) -> dict[str, Difference]:
    """Judge each marked tensor against what the reference makes of the target's own operands."""
    found = _on_pinned(oracle, marked, marked.actual, known_faulty=known_faulty)
    near = (n for n, x in found.items() if x.is_wrong and x.relative_error < _unit(oracle, n))
    sources = {name: _computed_anew(oracle.cutter.graph, name) for name in near}
    if copies := {name: marked.actual[name] for name, each in sources.items() if each}:
        again = _on_pinned(oracle, marked, copies, set[str]().union(*sources.values()))
        found |= {name: each for name, each in again.items() if not each.is_wrong}
    return found


def _computed_anew(graph: Graph, copy: str) -> set[str]:
    """Find the tensors that a compiler may compute a second time, to write a copy of them.

    It may then round them in another way, so the copy is judged together with their nodes.
    """

    def written_by(name: str, ops: Container[str]) -> list[int]:
        return [index for index in graph.producers([name]) if graph.op(index) in ops]

    def moved_from(name: str) -> list[str]:
        return [graph.nodes[index].input[0] for index in written_by(name, _COPYING)]

    earlier = reachable(moved_from(copy), moved_from)
    return earlier if any(written_by(name, _ARITHMETIC) for name in earlier) else set()


def _unit(oracle: Oracle, name: str) -> float:
    """Give the relative size of the last place of a tensor's type, or 0 if it is no float."""
    kind, can = oracle.cutter.values.types.get(name), oracle.session.target.capabilities
    slack = kind and rounding.storage_slack(kind.element, can.precision)
    return 2 * slack.relative if slack else 0.0


def _on_pinned(
    oracle: Oracle,
    marked: Trial,
    wanted: Tensors,
    unpinned: Set[str] = frozenset(),
    known_faulty: Container[str] = (),
) -> dict[str, Difference]:
    """Judge the `wanted` tensors. The reference computes the `unpinned` ones for itself."""
    values = oracle.cutter.values
    actual = {name: x for name, x in marked.actual.items() if name not in unpinned}
    test_case = oracle.cutter.test_case(marked.subgraph)
    written = values.graph.producer
    every = {n: values.typed(n, x) for n, x in actual.items() if n in values and n in written}
    # A wrong shape or a wild index would stop the reference at the next node.
    safe = {
        n: x for n, x in every.items() if is_float(x.dtype) and x.shape == values.outline(n).shape
    }
    spared = values.left_out | (unpinned & marked.actual.keys())
    spared = spared - oracle.cutter.data_free - actual.keys() - test_case.inputs.keys()
    unmarked = {name: values.outline(name).shape for name in spared}
    found: dict[str, Difference] = {}
    reference, can = oracle.session.reference, oracle.session.target.capabilities
    for pinned in (every, safe) if len(safe) < len(every) else (every,):
        if left := {name: array for name, array in wanted.items() if name not in found}:
            model, feeds = edit.pin(test_case.model, pinned)
            inputs, forgives = test_case.inputs | feeds, oracle.forgives_overflow
            terms = can.precision, forgives, can.scales, unmarked, known_faulty
            found |= OwnErrors(reference, model, inputs, *terms).measure(left)
    return found
