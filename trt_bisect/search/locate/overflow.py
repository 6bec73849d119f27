"""Tell an overflow under a builder flag from a defect, where no small subgraph shows it.

The builder chooses each layer's type by timing, so it often gives a subgraph FP32. Bisecting would
follow those timings for many builds, and could end at an innocent node.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from trt_bisect.judge import Evidence, overflow
from trt_bisect.judge.causes.overflow import Loss
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.wrong_values import around
from trt_bisect.search.result import Diagnosis

_MOST_TRIED = 256


def overflows_as_a_whole(whole: Whole, findings: Findings) -> bool:
    """Say whether the model overflows though no small subgraph does, and record that.

    If so, it is right with the nodes that are out of range in FP32, and needs no search.
    """
    oracle, cutter, target = whole.oracle, whole.oracle.cutter, whole.oracle.session.target
    if not target.capabilities.has_layer_precision or not whole.trial.wrong or not whole.bound:
        return False
    if not (first := next(harmful := _harmful(whole), None)):
        return False
    target.progress.enter("Testing for overflow")
    near = (cutter.runnable(x) for x in around(cutter, first.node, cutter.whole.nodes))
    if oracle.first_failing(near):
        return False
    nodes = overflow.touching(cutter.graph, losses := [first, *harmful])
    names = sorted(cutter.graph.nodes[index].name for index in nodes)
    options = {"fp32_nodes": (*target.capabilities.fp32_nodes, *names)}
    outcome = oracle.trials.attempt(cutter.test_case(cutter.whole), options, warm=True)
    if not outcome or not outcome.first or not whole.bound.agrees(outcome.first):
        return False
    _blame(losses, whole, findings)
    findings.note(
        "With the nodes that pass FP16's range kept in FP32, the model is right. No small subgraph "
        "showed the overflow: the builder chooses each layer's type by its speed, so any of these "
        "nodes may overflow in one build and not in the next."
    )
    return True


def _harmful(whole: Whole) -> Iterator[Loss]:
    """Yield the losses that could spoil a wrong output. A mask may overflow and do no harm."""
    values, bound, graph = whole.oracle.cutter.values, whole.bound, whole.oracle.cutter.graph
    assert bound
    wide = set(whole.oracle.session.target.capabilities.fp32_nodes)
    wrong = [each.tensor for each in whole.trial.wrong]
    losses = (
        loss
        for loss in overflow.losses(values, bound.precision)
        if not wide.issuperset(graph.nodes[i].name for i in overflow.touching(graph, [loss]))
    )
    for loss in islice(losses, _MOST_TRIED):
        outputs = values.run_with({loss.tensor: overflow.likeliest(loss, graph)})
        if outputs and not bound.agrees({name: outputs[name] for name in wrong}, quick=True):
            yield loss


def _blame(losses: Sequence[Loss], whole: Whole, findings: Findings) -> None:
    cutter, trial, graph = whole.oracle.cutter, whole.trial, whole.oracle.cutter.graph
    first = losses[0].node
    found = Diagnosis(
        Evidence(cause=overflow.cause_of(losses[0], cutter.values)),
        graph,
        trial,
        cutter.standalone(trial.subgraph),
        [graph.nodes[index] for index in cutter.real_nodes(cutter.whole.nodes - {first})],
        trial.expected,
        trial.allowance,
        occurs_at=[graph.nodes[x.node].name for x in losses if graph.op(x.node) == graph.op(first)],
    )
    findings.record(diagnoses=[found])
