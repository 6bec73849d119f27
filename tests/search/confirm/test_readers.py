"""Where any reader of a tensor would show a fault, the node that writes it is the culprit."""

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import locate, node_names, normal, parse, text
from tests.search.workarounds.test_workaround import QUICK, assert_works
from tests.targets import AtEach, Compiled, Planted

X = normal(4, 8)
MODEL = """(float[4, 8] x) => (float[4, 8] y)
    { a = Sin(x) bad = Softsign(a) b = Sinh(bad) c = Atan(b) y = Asinh(c) }"""


def readers(model, node):
    """Those that it may be fused with."""
    is_marked = node.output[0] in targets.outputs(model)
    return [] if is_marked else [x for x in model.graph.node if node.output[0] in x.input]


def when_read(by=lambda reader, model: True):
    def when(node, model, _):
        return node.op_type == "Softsign" and any(by(x, model) for x in readers(model, node))

    return Compiled(AtEach(when))


def test_the_writer_is_blamed_reduced_and_worked_around():
    report = tb.bisect(parse(MODEL), X, target=when_read(), workers=1)
    assert (report.culprit.name, node_names(report)) == ("BAD", ["BAD", "B"])
    assert report.findings[0].is_minimal and report.reproducer.inputs["a"].shape == (1, 1)
    assert "only if the culprit's result is read, by 'B' (Sinh) or other ops" in text(report)
    assert "may begin in a node before it" not in text(report)
    assert_works(report, X)


def test_a_neutral_reproducer_keeps_that_culprit():
    report = locate(parse(MODEL), X, target=when_read(), neutral=True, workers=1)
    assert report.reproducer._record.culprit["op_type"] == "Softsign"


@pytest.mark.parametrize(
    ("by", "culprit"),
    [
        (lambda reader, model: reader.op_type == "Sinh", "B"),
        (lambda reader, model: reader.op_type != "Concat", "B"),
        (lambda reader, model: reader.op_type in ("Sinh", "Concat"), "B"),
        (lambda reader, model: readers(model, reader), "BAD"),
        (lambda reader, model: reader.op_type == "Sinh" and readers(model, reader), "B"),
    ],
    ids=["one op", "pointwise ops", "two ops", "any two readers", "a fusion that is read"],
)
def test_the_blame_moves_only_past_nodes_that_any_other_can_replace(by, culprit):
    assert locate(parse(MODEL), X, target=when_read(by), workers=1).culprit.name == culprit


def test_a_result_that_is_right_only_as_an_output():
    """Marked, the reader seems to have an error of its own."""

    def target(model, inputs, profile):
        for node in [
            x for x in model.graph.node if "bad" in x.input and targets.find(model, "BAD")
        ]:
            node.input[:] = ["a"] * len(node.input)
        return targets.healthy(model, inputs, profile)

    assert locate(parse(MODEL), X, target=target).culprit.name == "BAD"


def test_of_two_operands_the_wrong_one_is_followed():
    graph = "(float[4, 8] x) => (float[4, 8] y) { a = Sin(x) bad = Softsign(x) y = Add(a, bad) }"
    target = when_read(lambda _, model: targets.find(model, "A"))
    report = locate(parse(graph), X, target=target, workers=1)
    assert (report.culprit.name, node_names(report)) == ("BAD", ["A", "BAD", "Y"])


def test_its_other_places_may_have_other_readers():
    ops = ("Sinh", "Atan", "Asinh", "Neg")
    lines = [f"s{n} = Softsign(t{n}) t{n + 1} = {op}(s{n})" for n, op in enumerate(ops)]
    model = parse(f"(float[4, 8] t0) => (float[4, 8] t4) {{ {' '.join(lines)} }}")
    report = tb.bisect(model, X, target=when_read(), workers=1, **QUICK)
    assert [each.nodes for each in report.causes] == [["S0", "S1", "S2", "S3"]]
    assert len(report.findings) == 1
    assert_works(report, X)


def test_no_node_is_blamed_if_any_two_would_do():
    def target(model, inputs, profile):
        nodes = model.graph.node
        is_chain = any(readers(model, each) for each in nodes)
        return (
            Planted(nodes[-1].name)(model, inputs, profile)
            if is_chain
            else targets.healthy(model, inputs, profile)
        )

    report = locate(parse(MODEL), X, target=Compiled(target), workers=1)
    assert (report.verdict, report.culprit) == ("wrong", None)
