"""Keep a remedy from giving NaN where rounding may turn a quotient into 0/0.

Whether it does is chance, which no proof on a few samples rules out. So every remedy has these
guards, and is held to the original with them.
"""

import weakref

import numpy as np
from onnx import ModelProto

from trt_bisect.judge.causes.divisors import LostQuotient, lost_quotients
from trt_bisect.judge.difference import distance
from trt_bisect.rewrites import GUARD, rewritten
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.subgraph.known import known_of

_GUARDS = weakref.WeakKeyDictionary[Cutter, Change]()


def guards(cutter: Cutter) -> Change:
    """Give the change that guards each quotient which needs it. It is empty for most models."""
    if cutter not in _GUARDS:
        lost = lost_quotients(cutter.values, cutter.graph.in_use())
        names = [cutter.graph.nodes[i].name for i, each in lost.items() if _needs(cutter, i, each)]
        _GUARDS[cutter] = Change(rewritten=dict.fromkeys(sorted(names), GUARD))
    return _GUARDS[cutter]


def guarded(cutter: Cutter) -> ModelProto:
    model, forms = cutter.graph.model, guards(cutter).rewritten
    return rewritten(model, forms, known_of(cutter)) if forms else model


def _needs(cutter: Cutter, index: int, found: LostQuotient) -> bool:
    """Say whether a 0/0 at a node would spoil the outputs. Some models replace a NaN themselves."""
    graph = cutter.graph
    spoilt, mended = (found.outputs_with(x, cutter.values) for x in (np.nan, 0))
    if not mended or any(n not in spoilt or x.shape != spoilt[n].shape for n, x in mended.items()):
        return False
    changes = [x[distance(mended[name], x) > 0] for name, x in spoilt.items()]
    if any(np.isfinite(x).any() for x in changes) or not any(x.size for x in changes):
        return False
    return GUARD.replacement(graph.model, graph.nodes[index], known_of(cutter)) is not None
