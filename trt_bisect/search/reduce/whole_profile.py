"""Keep a test case valid at every shape of its profile, and not only at min, opt and max.

A cut or an edit can leave inputs whose sizes depend on each other, which no profile can say.
"""

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, edit
from trt_bisect.judge import Reference, ReferenceFailed
from trt_bisect.loading.generate import generate
from trt_bisect.loading.shape_grid import all_over
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Tensors

_DEPTHS, _MOST_ADDED = (1, 2, 4, 8, 16, 32), 64


def runs_all_over(test_case: TestCase, reference: Reference) -> bool:
    """Say whether the reference runs it at the corners of each profile, and at shapes between."""
    if not test_case.profiles:
        return True
    graph = Graph(test_case.model)
    points = all_over(graph, test_case.profiles)
    model, own = edit.widen(graph.model), test_case.inputs

    def runs(samples: list[Tensors]) -> bool:  # One job, which ends at the first shape that fails.
        try:
            return bool(reference.run_wide(model, samples))
        except ReferenceFailed:
            return False

    # An input outside the profile needs its own values if they are sizes, and new ones if indices.
    try:
        seeded = [generate(graph, point) for point in points]
        fixed = {name: array for name, array in own.items() if name not in points[0]}
        has_integers = any(array.dtype.kind in "iu" for array in fixed.values())
        return runs([each | fixed for each in seeded]) or (has_integers and runs(seeded))
    except BisectError:
        return False


def with_earlier_nodes(fault: Fault) -> TestCase | None:
    """Grow the cut towards the model's inputs until it runs all over. None if it never does."""
    cutter, nodes, tried = fault.cutter, set(fault.nodes), fault.nodes
    for depth in range(1, _DEPTHS[-1] + 1):
        nodes |= {parent for index in nodes for parent in cutter.graph.parents(index)}
        if len(cutter.main_nodes(nodes - fault.nodes)) > _MOST_ADDED:
            break
        if depth in _DEPTHS and (wider := cutter.runnable(nodes - cutter.removed)).nodes != tried:
            if runs_all_over(test_case := cutter.standalone(wider), cutter.reference):
                return test_case
            tried = wider.nodes
    return None
