"""The search for an equivalent graph, and its proof."""

import json

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, chain, normal, parse, text, with_near_ties
from tests.search.workarounds.test_workaround import QUICK, assert_works
from tests.targets import AtEach, Compiled, Planted, is_op
from trt_bisect.graph import walk
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.search.workarounds import changes

X = normal(2, 3, 4)
PROFILE = {"x": ((1, 3, 4), (2, 3, 4), (6, 3, 4))}


def on_axis_1(node, *_):
    return node.op_type.endswith("Softmax") and walk.attribute(node, "axis") == 1


def softmaxes(count=1, dims="2, 3, 4", opset=17):
    lines = [
        f"s{n} = Softmax <axis = 1> ({f'a{n - 1}' if n else 'x'}) a{n} = Add(s{n}, x)"
        for n in range(count)
    ]
    return parse(
        f"(float[{dims}] x) => (float[{dims}] a{count - 1}) {{ {' '.join(lines)} }}", opset
    )


def assert_same_ends(patched, original):
    assert patched.graph.input == original.graph.input
    assert patched.graph.output == original.graph.output


def test_another_form_mends_every_place_and_keeps_the_profile():
    model = softmaxes(3, "n, 3, 4")
    report = tb.bisect(model, X, profile=PROFILE, target=AtEach(on_axis_1), **QUICK)
    found = report.workaround
    assert (found.nodes, found.profile, report.fallback) == (["S0", "S1", "S2"], PROFILE, None)
    assert "Move the axis of 'S0' and 2 more to the end, between Transposes" in text(report)
    assert "(x 1x3x4)" in found.description and "(x 6x3x4)" in found.description
    assert json.loads(report.to_json())["workaround"]["nodes"] == found.nodes
    assert_same_ends(found.model, model)
    assert tb.sweep(found.model, PROFILE, target=found.target).verdict == "match"


def test_a_rewrite_comes_before_a_static_profile():
    target = AtEach(lambda node, _, profile: on_axis_1(node) and targets.is_dynamic(profile))
    report = tb.bisect(softmaxes(1, "n, 3, 4"), X, profile=PROFILE, target=target, **QUICK)
    assert (report.workaround.profile, report.workaround.nodes) == (PROFILE, ["S0"])


def test_a_form_that_is_wrong_at_another_shape_is_not_offered_as_it_is():
    def target(model, inputs, profile):
        is_large = any(x.shape[0] == 6 for x in inputs.values())
        last = AtEach(lambda node, *_: walk.attribute(node, "axis") == 2 and is_large)
        return AtEach(on_axis_1, base=last)(model, inputs, profile)

    report = tb.bisect(softmaxes(1, "n, 3, 4"), X, profile=PROFILE, target=target, **QUICK)
    assert tb.sweep(report.workaround.model, PROFILE, target=target).verdict == "match"


@pytest.mark.parametrize("can_run", [True, False])
def test_a_form_that_is_not_equivalent_is_never_offered(monkeypatch, request, can_run):
    """Not even if the target only builds, or its own error makes up for the difference."""

    @rewrite("Resize", "Sub", words="spoil {}")
    def spoilt(site):
        return site.Add(site.input(0), -0.75 if site.op == "Sub" else 1)

    monkeypatch.setattr(changes, "REWRITES", [spoilt])
    if can_run:
        model = parse("(float[4] x) => (float[4] y) { y = Sub(x, zero) }", zero=np.float32(0))
        report = tb.bisect(model, target=AtEach(is_op("Sub", "Add")), **QUICK)
    else:
        request.getfixturevalue("rtx")
        report = bisect_case("resize_antialias", **QUICK)
    assert report.workaround is None
    assert "1 other form of" in text(report.findings[0])


def test_near_ties_do_not_let_a_form_pass_as_equivalent(monkeypatch):
    @rewrite("Mean", words="spoil {}")
    def spoilt(site):
        return site.Add(site.input(0), -0.75)

    monkeypatch.setattr(changes, "REWRITES", [spoilt])
    target = AtEach(is_op("Mean"), targets.refuse, base=AtEach(is_op("Add"), base=targets.tf32))
    assert tb.bisect(*with_near_ties("y = Mean(g, g)"), target=target, **QUICK).workaround is None


def test_causes_are_combined_and_a_fault_behind_them_is_mended_too():
    model = parse(
        """(float[2, 3, 4] x) => (float[2, 3, 1] y) {
            s = Softmax <axis = 1> (x) p = Softplus(s) y = ReduceLogSumExp <axes = [2]> (p) }"""
    )
    target = AtEach(is_op("Softplus", "ReduceLogSumExp"), targets.refuse, base=AtEach(on_axis_1))
    report = tb.bisect(model, X, target=Compiled(target), **QUICK)
    assert (report.verdict, report.workaround.nodes) == ("fails", ["S", "P", "Y"])
    assert "; then move the axis of 'S'" in text(report)
    assert_works(report, X)


def test_a_fault_in_a_function_is_reached_by_inlining_it():
    functions = """<domain: "local", opset_import: ["" : 17]>
        block (x) => (y) { s = Softmax <axis = 1> (x) y = Add(s, x) }"""
    graph = "(float[2, 3, 4] x) => (float[2, 3, 4] b) { a = local.block(x) b = local.block(a) }"

    def target(model, inputs, profile):
        model = onnx.inliner.inline_local_functions(model)
        for number, node in enumerate(model.graph.node):
            node.name = f"n{number}"
        return AtEach(on_axis_1)(model, inputs, profile)

    report = tb.bisect(parse(graph, functions=functions), X, target=target, **QUICK)
    assert report.workaround.nodes == ["A", "B"]
    assert "Inline the function that 'A', 'B' calls; then move the axis" in text(report)
    assert_works(report, X)


def test_a_fusion_is_broken_without_a_new_output():
    def is_fused(node, model, _):
        sources = [each.op_type for each in model.graph.node if each.output[0] in node.input]
        is_marked = not targets.outputs(model).isdisjoint(node.input)
        return node.op_type == "Asinh" and sources == ["Sin"] and not is_marked

    model = parse("(float[2, 3, 4] x) => (float[2, 3, 4] y) { s = Sin(x) y = Asinh(s) }")
    report = tb.bisect(model, X, target=AtEach(is_fused), **QUICK)
    assert "Pass the result of 'S' through" in text(report)
    assert_same_ends(report.workaround.model, model)
    assert_works(report, X)


def test_a_fault_that_the_outputs_hardly_show_gets_one_too():
    graph = """(float[2, 3, 4] x) => (float[2, 3, 4] y) {
        s = Softmax <axis = 1> (x) t = Mul(s, tiny) y = Add(t, x) }"""
    model = parse(graph, tiny=np.float32(1e-12))
    report = tb.bisect(model, X, target=AtEach(on_axis_1), **QUICK)
    assert (report.verdict, report.workaround.nodes) == ("wrong", ["S"])
    assert_works(report, X)


def test_a_size_that_the_data_sets_is_not_taken_for_fixed():
    graph = """(float[8] x) => (float[1, ?] y) {
        m = Greater(x, zero) i = NonZero(m) f = Cast <to = 1> (i) y = Tile(f, twice) }"""
    model = parse(graph, zero=np.float32(0), twice=[1, 2])
    patched = tb.bisect(model, normal(8), target=AtEach(is_op("Tile")), **QUICK).workaround.model
    y = targets.healthy(patched, {"x": np.ones(8, "f4")}, None)["y"]
    assert y.tolist() == [[*range(8), *range(8)]]


def test_the_slowdown_is_measured_where_a_run_can_be_timed(tmp_path):
    target = Compiled(targets.fused("T1", "T2"))
    report = tb.bisect(chain(), target=target, **QUICK)
    assert 0 < report.workaround.slowdown == json.loads(report.to_json())["workaround"]["slowdown"]
    assert f"A run takes {report.workaround.slowdown:.2f} times as long" in text(report)
    assert tb.bisect(chain(), target=target.fault, **QUICK).workaround.slowdown is None
    refusing = Compiled(targets.fused("T1", "T2", effect=targets.refuse))
    assert tb.bisect(chain(), target=refusing, **QUICK).workaround.slowdown is None


def test_places_that_the_search_left_for_later_are_mended_in_one_go(monkeypatch):
    monkeypatch.setattr("trt_bisect.search.locate.places._MOST_CANDIDATES", 0)
    monkeypatch.setattr("trt_bisect.search.locate.failures.first_failing_place", lambda *_: None)

    def is_fused(node, model, _):
        return on_axis_1(node) and any(node.output[0] in x.input for x in model.graph.node)

    report = tb.bisect(softmaxes(6), X, target=Compiled(AtEach(is_fused, targets.refuse)), **QUICK)
    assert report.is_complete and len(report.causes[0].nodes) == 6
    assert report.workaround.nodes == [f"S{n}" for n in range(6)]
    assert "; then" not in report.workaround.description


def test_the_page_shows_the_graph_before_and_after():
    page = tb.bisect(softmaxes(), X, target=AtEach(on_axis_1), **QUICK)._repr_html_()
    before, after = page.partition("<h4>Before</h4>")[2].split("<h4>After</h4>")
    assert (before.count(">Transpose<"), after.count(">Transpose<")) == (0, 2)
    assert ">Softmax<" in before and ">Add<" in after
    setting = tb.bisect(chain(), target=Planted("T1"), workaround=False, **QUICK)._repr_html_()
    assert "<h4>Before</h4>" not in setting


def test_a_large_rewrite_is_counted_and_not_drawn(monkeypatch):
    monkeypatch.setattr("trt_bisect.report.page.before_and_after._MOST_DRAWN", 2)
    page = tb.bisect(softmaxes(), X, target=AtEach(on_axis_1), **QUICK)._repr_html_()
    after = page.partition("<h4>After</h4>")[2]
    assert "too many to draw" in after and "2 Transpose" in after and "<svg" not in after


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("resize_antialias", 1),
        ("topk_4000", 1),
        ("uint8_transpose_before_cast", 2),
        ("dynamic_quantisation", 12),
        ("many_blockers", 18),
    ],
)
def test_what_the_real_parser_and_builder_refuse_is_rewritten(rtx, name, nodes):
    report = bisect_case(name, **QUICK)
    assert (report.verdict, len(report.workaround.nodes)) == ("fails", nodes)
    onnx.checker.check_model(report.workaround.model, full_check=True)
    assert not json.loads(report.to_json())["workaround"]["options"]


def test_a_form_whose_own_nodes_fail_is_rewritten_in_turn():
    def refuse_otherwise():
        raise RuntimeError("no such kernel")

    graph = "(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = HardSwish(x) }"
    behind = AtEach(is_op("HardSigmoid"), refuse_otherwise)
    target = Compiled(AtEach(is_op("HardSwish"), targets.refuse, base=behind))
    report = tb.bisect(parse(graph, 18), X, target=target, **QUICK)
    assert "by which ONNX defines it; then " in text(report)
    assert_works(report, X)


def test_a_count_that_the_data_sets_is_not_folded():
    graph = """(float[8] x) => (float[?] y, int64[?] j) {
        m = Greater(x, zero) i = NonZero(m) flat = Squeeze(i, first) g = Gather(x, flat)
        s = Shape(g) k = Min(s, five) y, j = TopK(g, k) }"""
    model = parse(graph, zero=np.float32(0), five=[5], first=[0])
    target = AtEach(lambda x, m, _: x.op_type == "TopK" and targets.find(m, "K"), targets.refuse)
    x = np.array([1, 2, 3, -1, -1, -1, -1, -1], "f4")
    report = tb.bisect(model, x, target=Compiled(target), **QUICK)
    assert report.workaround is None
    assert report.fallback.run(np.arange(8, dtype="f4"))["y"].tolist() == [7, 6, 5, 4, 3]


def test_a_size_that_is_the_same_at_every_corner_is_not_taken_for_fixed():
    graph = """(float[n] x) => (float[?] y) {
        s = Shape(x) r = Mod(s, eight) head = Slice(x, start, r) y = Tile(head, twice) }"""
    model, profile = parse(graph, eight=[8], start=[0], twice=[2]), {"x": ((34,), (66,), (130,))}
    report = tb.bisect(model, normal(66), profile=profile, target=AtEach(is_op("Tile")), **QUICK)
    x = np.arange(37, dtype="f4")
    assert (
        targets.healthy(report.workaround.model, {"x": x}, profile)["y"].tolist() == [*range(5)] * 2
    )


LOOP = """(float[2, 3, 4] x) => (float[2, 3, 4] y) { a = Neg(x)
    y = Loop(three, yes, a) <body = turn (int64 n, bool go, float[2, 3, 4] v)
        => (bool on, float[2, 3, 4] w) {
            on = Identity(go) s = Softmax <axis = 1> (v) w = Add(s, v) }> }"""


def test_a_wrong_node_in_a_loop_is_rewritten_there():
    def target(model, inputs, profile):
        for graph in walk.nested_graphs(model.graph):
            for node in filter(on_axis_1, graph.node):
                node.attribute[0].i = 0
        return targets.healthy(model, inputs, profile)

    report = tb.bisect(parse(LOOP, three=np.int64(3), yes=True), X, target=target, **QUICK)
    assert (report.culprit.op_type, report.workaround.nodes) == ("Softmax", ["Y"])
    assert "Move the axis of each Softmax inside 'Y' to the end" in text(report)
    assert_works(report, X)


def test_a_node_in_a_loop_that_the_real_parser_refuses(rtx):
    resize = 'r = Resize <mode = "linear", antialias = 1> (v, , half) s = ReduceMean(r)'
    graph = LOOP.replace("s = Softmax <axis = 1> (v)", resize)
    model = parse(graph, 18, three=np.int64(3), yes=True, half=np.array([1, 1, 0.5], "f4"))
    report = tb.bisect(model, X, **QUICK)
    assert "each Resize inside 'Y'" in report.workaround.description
    onnx.checker.check_model(report.workaround.model, full_check=True)
