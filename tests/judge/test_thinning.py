"""Of a model with too many inner tensors only some are looked at, and faults are still found."""

import numpy as np
import pytest

import trt_bisect as tb
from benchmarks.attention import attention_model
from tests import targets
from tests.models import locate, normal, parse, text
from trt_bisect.graph import Graph, cut
from trt_bisect.graph.thinning import thinned
from trt_bisect.judge import memory

MOST = 2**19


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(memory, "_MOST", MOST)


def attention():
    return attention_model(3, 96, 32, 4, np.float32)


def check(target, **options):
    return locate(*attention(), target=tb.Custom(target, "tf32"), **options)


@pytest.mark.parametrize(("most", "longest"), [(0, 90), (3, 45), (10, 22), (30, 12), (999, 1)])
def test_the_kept_tensors_divide_the_graph_within_the_budget(most, longest):
    graph = Graph(attention()[0])
    inner = (name for name in graph.consumers if name in graph.producer)
    sizes = {name: 12 if name.endswith(("scores", "scaled", "softmax")) else 1 for name in inner}
    kept = thinned(graph, sizes, most)
    assert most / 2 <= sum(map(sizes.get, kept)) <= most or kept == sizes.keys()

    def stretch_to(end):
        known = dict.fromkeys({"x", *kept} - {end}, np.zeros(1, np.float32))
        return len(cut.continuing(graph, [end], known).graph.node)

    assert max(map(stretch_to, [*kept, *graph.outputs])) <= longest


def test_a_healthy_model_matches_and_the_report_says_what_was_left_out():
    report = check(targets.tf32)
    assert (report.verdict, report.is_complete, report.builds) == ("match", True, 2)
    assert "by itself or with its neighbours" in text(report)
    seen = [layer.tensor for layer in report.layers]
    assert MOST / 2 < sum(report.values(name).expected.nbytes for name in seen[:-1]) <= MOST
    with pytest.raises(tb.BisectError, match=r"tb\.probe"):
        report.values("b1/softmax")


def test_max_marked_bytes_brings_back_every_tensor():
    report = check(targets.tf32, max_marked_bytes=2**30)
    assert "Each node was also checked by itself" in text(report)
    np.testing.assert_allclose(*report.values("b1/softmax"), atol=1e-2)


def test_a_probe_shows_a_tensor_that_was_left_out():
    report = tb.probe(*attention(), start="b1/scores", end="b1/softmax", target=targets.healthy)
    np.testing.assert_allclose(*report.values("b1/softmax"), atol=1e-6)
    assert report.verdict == "match"


@pytest.mark.parametrize("node", ["b0/scores", "b1/softmax", "b1/key_heads", "b2/gate", "b2/down"])
def test_a_small_fault_is_traced_to_its_node(node):
    report = check(targets.Planted(node, scale=1.02, shift=0.0, base=targets.tf32))
    assert (report.verdict, report.culprit.name) == ("wrong", node)


def test_a_stretch_that_passes_narrowly_is_looked_into(monkeypatch):
    monkeypatch.setattr(memory, "_MOST", MOST // 2)
    report = check(targets.Planted("b1/gate", shift=0.0033, base=targets.tf32))
    assert (report.verdict, report.culprit.name) == ("wrong", "b1/gate")


def test_the_inner_node_of_a_fault_is_blamed_though_its_result_was_left_out():
    target = targets.Planted("b1/scaled", lambda model, _: targets.find(model, "b1/mixed"), scale=2)
    assert check(target).culprit.name == "b1/scaled"


def test_an_overflow_in_a_tensor_that_was_left_out_is_found():
    model = parse(
        """(float[512, 1] x) => (float[512, 1] y) {
        wide = MatMul(x, w) large = Mul(wide, k) small = Div(large, k)
        y = ReduceMax<axes=[1]>(small) }""",
        w=normal(1, 512),
        k=np.float32(3e4),
    )
    report = locate(model, normal(512, 1), target=tb.Custom(targets.fp16, "fp16"))
    assert (report.verdict, report.culprit.name) == ("overflow", "LARGE")
