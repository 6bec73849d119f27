"""Keep a remedy from giving NaN where rounding may turn a quotient into 0/0.

Whether it does is chance, which no proof on a few samples rules out. So every remedy has these
guards, and is held to the original with them.
"""

import weakref

import numpy as np
from onnx import ModelProto

from trt_bisect.judge.causes.divisors import lost_quotient, sum_behind
from trt_bisect.judge.difference import distance
from trt_bisect.rewrites import GUARD, rewritten
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.subgraph.known import known_of

_GUARDS = weakref.WeakKeyDictionary[Cutter, Change]()


def guards(cutter: Cutter) -> Change:
    """Give the change that guards each quotient which needs it. It is empty for most models."""
    if cutter not in _GUARDS:
        names = [cutter.graph.nodes[i].name for i in cutter.graph.in_use() if _needs(cutter, i)]
        _GUARDS[cutter] = Change(rewritten=dict.fromkeys(sorted(names), GUARD))
    return _GUARDS[cutter]


def guarded(cutter: Cutter) -> ModelProto:
    model, forms = cutter.graph.model, guards(cutter).rewritten
    return rewritten(model, forms, known_of(cutter)) if forms else model


def _needs(cutter: Cutter, index: int) -> bool:
    """Say whether a 0/0 at a node would spoil the outputs. Some models replace a NaN themselves."""
    graph = cutter.graph
    if graph.op(index) != "Div" or sum_behind(graph, graph.nodes[index].input[1]) is None:
        return False
    if not (found := lost_quotient(cutter.values, index)):
        return False
    outputs, values = found.outputs_with_nan(cutter.values), cutter.values
    if not outputs or any(
        n not in values or x.shape != values[n].shape for n, x in outputs.items()
    ):
        return False
    makes_numbers = (
        (np.isfinite(x) & (distance(values[name], x) > 0)).any() for name, x in outputs.items()
    )
    if any(makes_numbers) or all(np.isfinite(x).all() for x in outputs.values()):
        return False
    return GUARD.replacement(graph.model, graph.nodes[index], known_of(cutter)) is not None
