"""On seeded random graphs with a planted fault, the culprit is exact."""

import os
import random

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from benchmarks.scaling import residual_model
from tests import targets
from tests.models import chain, locate, text
from tests.targets import Planted
from trt_bisect.graph import Graph
from trt_bisect.judge import Reference
from trt_bisect.search.subgraph import Cutter, inlined
from trt_bisect.trials.runner import Runner

SEEDS = range(int(os.environ.get("TRT_BISECT_SEEDS", "6")))


@pytest.fixture(params=[tb.Custom, targets.Compiled], ids=["function", "compiled"])
def backend(request):
    return request.param


def graph_for(seed, dynamic=None):
    return random_graph(seed, dynamic=seed % 2 if dynamic is None else dynamic, structures=True)


def float_nodes(model):
    not_float = ("Greater", "QuantizeLinear", "Shape")
    shapes = {node.output[0] for node in model.graph.node if node.op_type == "Shape"}
    return [
        n for n in model.graph.node if n.op_type not in not_float and shapes.isdisjoint(n.input)
    ]


def names(report):
    return [node.name for node in report.reproducer.model.graph.node]


def run(target, model, inputs, profile):
    return target(onnx.ModelProto.FromString(model.SerializeToString()), inputs, profile)


def shows(target, *case):
    """A Softmax or a normalisation can cancel a planted shift."""
    right, actual = run(targets.healthy, *case), run(target, *case)
    return any(not np.allclose(actual[name], x, atol=0.05) for name, x in right.items())


def assert_reproduces(target, report):
    reproducer = report.reproducer
    onnx.checker.check_model(reproducer.model, full_check=True)
    actual = run(target, reproducer.model, reproducer.inputs, reproducer.profile)
    assert any(
        not np.allclose(actual[name], x, atol=0.01) for name, x in reproducer.expected.items()
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_one_wrong_node(seed, backend):
    model, inputs, profile = graph_for(seed)
    node = random.Random(seed).choice(float_nodes(model))
    target = Planted(node.name)
    report = tb.bisect(model, inputs, profile=profile, target=backend(target), workaround=False)
    assert (report.verdict, len(report.findings)) == ("wrong", 1), report
    assert (report.culprit.name, report.culprit.op_type) == (node.name, node.op_type)
    assert len(names(report)) <= 3  # A Reshape keeps its shape arithmetic, and a DQ its Q.
    assert report.builds <= (34 if backend is tb.Custom else 40)  # A function's shapes are builds.
    assert_reproduces(target, report)


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_pair_that_marking_hides(seed, backend):
    model, inputs, profile = graph_for(seed + 1000)
    nodes = float_nodes(model)
    pairs = [
        (a.name, b.name)
        for a in nodes
        for b in nodes
        if a.output[0] in b.input and len(a.output) == 1
    ]
    random.Random(seed).shuffle(pairs)
    first, second = next(x for x in pairs if shows(targets.fused(*x), model, inputs, profile))
    target = targets.fused(first, second)
    report = tb.bisect(model, inputs, profile=profile, target=backend(target))
    assert (report.verdict, len(report.findings)) == ("wrong", 1), report
    assert report.culprit.name == second, report
    assert first in [node.name for node in report.findings[0].needs]
    assert "tensors are marked as outputs" in text(report)
    assert_reproduces(target, report)


@pytest.mark.parametrize("seed", SEEDS)
def test_fault_that_needs_a_dynamic_shape(seed, backend):
    model, inputs, profile = graph_for(seed + 2000, dynamic=True)
    node = random.Random(seed).choice(float_nodes(model))
    target = Planted(node.name, lambda _, profile: targets.is_dynamic(profile))
    report = locate(model, inputs, profile=profile, target=backend(target))
    assert report.verdict == "wrong"
    assert report.culprit.name == node.name, report
    assert len(names(report)) <= 3
    assert {tuple(s[0] for s in bounds) for bounds in report.reproducer.profile.values()} == {
        (1, 2, 5)
    }
    assert "needs a dynamic shape" in text(report)
    assert_reproduces(target, report)


@pytest.mark.parametrize("seed", SEEDS)
def test_crash(seed, backend):
    model, inputs, profile = graph_for(seed + 3000)
    node = random.Random(seed).choice(model.graph.node)
    target = backend(Planted(node.name, effect=targets.segfault))
    report = tb.bisect(model, inputs, profile=profile, target=target)
    assert (report.verdict, report.stage) == ("fails", "crash")
    assert report.culprit and report.culprit.name == node.name, report
    assert node.name in names(report)
    assert len(names(report)) <= 3


@pytest.mark.parametrize("phase", ["parse", "build", "run"])
def test_a_failure_keeps_its_phase(phase):
    target = targets.Compiled(targets.downstream("T2", "T9", effect=targets.refuse), phase)
    report = tb.bisect(chain(12), target=target)
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", phase, "T9")
    assert names(report) == ["T2", "T9"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_rounding_raises_no_alarm(seed, precision, backend):
    model, inputs, profile = graph_for(seed + 4000)
    target = backend(getattr(targets, precision), precision=precision)
    report = tb.bisect(model, inputs, profile=profile, target=target)
    assert report.verdict == "match", report
    assert report.findings == []


@pytest.mark.parametrize("block", [0, 37, 66, 99])
def test_a_hidden_fault_in_a_large_model_costs_few_nodes_built(block):
    report = tb.bisect(residual_model(400), target=targets.fused(f"mul{block}", f"add{block}"))
    assert (report.culprit.name, len(names(report))) == (f"add{block}", 2)
    assert sum(report._counts.sizes) <= 8 * 400


def test_a_window_that_trips_over_another_fault_is_split():
    """Only one window holds the pair, and it does not run."""

    def is_that_window(model, _):
        nodes = model.graph.node
        return (nodes[0].name, nodes[-1].name) == ("matmul8", "add11")

    pair = targets.fused("add9", "matmul10")
    target = Planted("add11", is_that_window, effect=targets.refuse, base=pair)
    report = locate(residual_model(96), target=target)
    assert report.culprit.name == "matmul10"
    assert not [size for size in report._counts.sizes if 16 < size < 94]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_segments_lead_to_every_fault_in_graph_order(seed):
    model, inputs, profile = random_graph(seed, steps=70, dynamic=seed % 2, structures=True)
    nodes = float_nodes(model)
    first, second = (nodes[at].name for at in sorted(random.Random(seed).sample(range(60), 2)))
    target = Planted(second, shift=20, base=Planted(first))
    report = locate(model, inputs, profile=profile, target=target, workers=4)
    assert [each.culprit.name for each in report.findings] == [first, second]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_failing_node_is_listed_and_no_other(seed):
    model, inputs, profile = graph_for(seed + 7000)
    failing, target = set(), targets.healthy
    for node in random.Random(seed).sample(float_nodes(model), 3):
        failing.add(node.name)
        target = Planted(node.name, effect=targets.refuse, base=target)
    report = locate(model, inputs, profile=profile, target=target)
    listed = {name for cause in report.causes for name in cause.nodes}
    assert listed == failing if report.is_complete else set() < listed <= failing, report


@pytest.mark.parametrize("seed", SEEDS)
def test_inlining_changes_no_output(seed):
    model, inputs, profile = graph_for(seed + 8000, dynamic=False)
    with Runner(tb.OnnxRuntime()) as runner:
        cutter = Cutter(Graph(model), inputs, [], Reference(runner))
        opened, closed = inlined(cutter, set(cutter.whole.nodes))
    assert not closed
    onnx.checker.check_model(opened.graph.model, full_check=True)
    before, after = (run(targets.healthy, x, inputs, profile) for x in (model, opened.graph.model))
    assert all(np.allclose(after[name], x, equal_nan=True) for name, x in before.items())
