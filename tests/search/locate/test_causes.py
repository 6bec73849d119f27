"""Every blocker at once, grouped by cause, and none that our own cut made."""

import json

import numpy as np
import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, chain, locate, node_names, normal, parse, text
from tests.targets import Planted, refuse
from trt_bisect.graph import walk


def listed(report):
    return [cause.nodes for cause in report.causes]


@pytest.fixture
def rtx_1_7(rtx):
    if not rtx.startswith("TensorRT-RTX 1.7"):
        pytest.skip(f"not known to be refused by {rtx}")


def test_two_causes_at_nine_nodes_each(rtx_1_7):
    report = bisect_case("many_blockers", workaround=False)
    assert listed(report) == [[f"{x}{n}" for n in range(9)] for x in ("antialias", "scatter")]
    assert [cause.finding for cause in report.causes] == report.findings
    assert report.is_complete and report.builds <= 20
    assert text(report).startswith("fails: 2 causes at 18 nodes stop this model on TensorRT.")
    assert "ScatterND, at 9 nodes, while parsing" in report.causes[1].summary
    page = report._repr_html_()
    assert page.index("2 causes at 18 nodes") < page.index("cannot parse the model")
    data = json.loads(report.to_json())
    assert [x["nodes"] for x in data["causes"]] == listed(report) and data["is_complete"]


def test_a_search_that_is_stopped_is_not_complete(rtx_1_7):
    assert not bisect_case("many_blockers", max_builds=4).is_complete


def test_dynamic_quantisation_is_two_causes_that_need_nothing_else(rtx_1_7):
    report = bisect_case("dynamic_quantisation", workaround=False)
    assert listed(report) == [[f"{x}{n}" for n in range(4)] for x in ("quantise", "matmul")]
    assert [each.needs for each in report.findings] == [(), ()]


def test_a_type_that_our_cut_guessed_makes_no_finding(rtx_1_7):
    report = bisect_case("int4_qmoe", workaround=False)
    assert (listed(report), report.is_complete) == ([["moe"]], False)
    assert "The rest was not checked in full: 1 of its nodes, from 'skip' on" in text(report)


def test_refusals_that_the_parser_gives_one_at_a_time_take_few_builds(rtx_1_7):
    lines = (f"a{n} = Sin(x) z{n} = NonZero(a{n})" for n in range(30))
    results = ", ".join(f"int64[1, n{n}] z{n}" for n in range(30))
    report = locate(parse(f"(float[6] x) => ({results}) {{ {' '.join(lines)} }}"))
    assert (listed(report), report.is_complete) == ([[f"Z{n}" for n in range(30)]], True)
    assert report.builds <= 10


def test_each_half_of_a_refused_pair_is_listed(rtx_1_7):
    pairs = (
        f"q{n} = QuantizeLinear(r{n}, s, z) d{n} = DequantizeLinear(q{n}, s, z)"
        f" r{n + 1} = Sin(d{n})"
        for n in range(3)
    )
    graph = f"(float[2, 8] r0) => (float[2, 8] r3) {{ {' '.join(pairs)} }}"
    report = locate(parse(graph, s=np.float32(0.1), z=np.int8(3)))
    assert listed(report) == [["Q0", "Q1", "Q2"], ["D0", "D1", "D2"]], report


def test_a_sound_dq_behind_a_refused_op_is_not_listed(rtx_1_7):
    model = parse(
        """(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) { q = QuantizeLinear(x, s, z)
        c = QLinearConv(q, s, z, w, s, z, s, z) d = DequantizeLinear(c, s, z) y = Sin(d) }""",
        s=np.float32(0.1),
        z=np.uint8(0),
        w=np.ones((1, 1, 1, 1), np.uint8),
    )
    report = locate(model)
    assert (listed(report), report.findings[0].needs) == ([["C"]], ()), report


def test_a_plugin_in_a_function_is_a_failure(rtx_1_7):
    function = """<domain: "local", opset_import: ["" : 17, "local" : 1]>
        F (a) => (c) { t = Neg(a) [swirl] c = local.Swirl(t) }"""
    model = parse("(float[6] x) => (float[6] y) { y = local.F(x) }", functions=function)
    assert listed(tb.bisect(model, workaround=False)) == [["swirl"]]


@pytest.mark.parametrize("is_declared", [False, True])
def test_the_search_goes_on_behind_ops_that_neither_side_knows(rtx_1_7, is_declared):
    model = parse(
        """(float[2, 8] x) => (float[n] u, int64[2, m] z) { p = local.Swirl(x) a = Sin(p)
        z = NonZero(a) q = local.Twirl(a) r = local.Swirl(q) u = Unique(r) }"""
    )
    for name in "pqr" if is_declared else "":
        model.graph.value_info.append(helper.make_tensor_value_info(name, 1, [2, 8]))
    report = locate(model)
    # With its operand's type unknown, only the op itself can be held against a node.
    behind = [["Z"]] if is_declared else []
    assert listed(report) == [["P", "R"], *behind, ["Q"], ["U"]], report
    assert report.is_complete == is_declared
    assert all(not each.needs for each in report.findings)


def test_a_build_failure_behind_the_parsers_comes_second(rtx_1_7):
    model = parse(
        """(float[5000] x) => (float[4000] v, float[n] u) { v, i = TopK(x, k) u = Unique(x) }""",
        k=[4000],
    )
    report = locate(model)
    assert [(x.stage, x.culprit.name) for x in report.findings] == [("parse", "U"), ("build", "V")]


def test_a_refused_node_in_a_function_is_named(rtx_1_7):
    function = """<domain: "local", opset_import: ["" : 17]>
        F (a) => (c) { [negate] t = Neg(a) [unique] c = Unique(t) }"""
    model = parse("(float[6] x) => (float[n] y) { y = local.F(x) }", functions=function)
    report = tb.bisect(model, workaround=False)
    assert listed(report) == [["unique"]] and "inside 'Y' (F)" in text(report)
    assert report.is_complete


def test_a_further_node_needs_a_build_of_its_own_and_not_only_the_same_op():
    target = targets.healthy
    for name in (failing := [f"T{n}" for n in (1, 4, 10, 13, 16, 22, 25)]):
        target = Planted(name, effect=refuse, base=target)
    report = locate(chain(27), target=target)
    assert (listed(report), len(report.findings), report.is_complete) == ([failing], 1, True)


def test_a_node_that_fails_only_when_it_is_cut_off_is_not_listed():
    def target(model, inputs, profile):
        last = (node for node in model.graph.node if node.output[0] in targets.outputs(model))
        if any(node.op_type == "Softplus" for node in last):
            refuse()
        return targets.healthy(model, inputs, profile)

    model = parse(
        """(float[8] x) => (float[8] p, float[8] q) { p = Softplus(x) a = Softplus(x) b = Neg(a)
        c = Softplus(b) d = Neg(c) q = Softplus(d) }"""
    )
    assert listed(locate(model, target=target)) == [["P", "Q"]]


def test_wrong_values_at_nodes_alike_are_one_cause():
    report = locate(chain(6), target=Planted("T1", base=Planted("T2", base=Planted("T4"))))
    assert (listed(report), len(report.findings)) == ([["T1", "T4"], ["T2"]], 3)
    assert report.is_complete and text(report).startswith("wrong: 2 causes at 3 nodes")


def test_what_is_complete():
    x = normal(2, 8)
    healthy = tb.bisect(chain(), x, target=targets.healthy)
    assert (healthy.causes, healthy.is_complete) == ([], True)
    assert not tb.compare(chain(), x, outputs={"t3": x}).is_complete
    assert not tb.bisect(chain(), x * np.nan, target=targets.healthy).is_complete


def test_the_list_is_not_complete_if_a_refused_op_reads_a_computed_uint8(rtx):
    model = parse(
        """(float[4] x) => (float[4] y) { d = Unique(x) narrow = Cast<to=2>(x)
        shifted = BitShift<direction="LEFT">(narrow, narrow) wide = Cast<to=1>(shifted)
        most = ReduceMax(d) y = Add(wide, most) }"""
    )
    report = locate(model, np.arange(4, dtype=np.float32))
    assert [cause.nodes for cause in report.causes] == [["D"], ["SHIFTED"]]
    assert not report.is_complete
    assert "from 'NARROW' on" in text(report)


def test_a_failure_of_two_nodes_is_reduced_once_and_listed_only_where_it_needs_both():
    """Block 2 is healthy. In block 5 the Softplus fails by itself, so its Elu is innocent."""

    def fails(node, model, _):
        is_pair = node.op_type == "Elu" and targets.find(model, f"A{node.name[1:]}")
        return node.name == "A5" or (is_pair and node.name != "T2")

    blocks = (f"a{n} = Softplus(n{n}) t{n} = Elu(a{n}) n{n + 1} = Neg(t{n})" for n in range(9))
    model = parse(f"(float[2, 8] n0) => (float[2, 8] n9) {{ {' '.join(blocks)} }}")
    report = locate(model, target=targets.Compiled(targets.AtEach(fails, refuse)), workers=1)
    places = {name for nodes in listed(report) for name in nodes}
    assert places == {"A5", *(f"T{n}" for n in (0, 1, 3, 4, 6, 7, 8))}
    assert report.is_complete and len(report.findings) == 2


def branches(*bodies, dims="2, 8"):
    """Has an If for each pair of bodies, which are ops that are applied to x in turn."""

    def body(name, ops):
        operands = ["x", *(f"{name}{n}" for n in range(len(ops)))]
        lines = (
            f"[{result}] {result} = {op.format(operand)}"
            for op, operand, result in zip(ops, operands, operands[1:], strict=False)
        )
        return f"{name} () => (float[?, ?] {operands[-1]}) {{ {' '.join(lines)} }}"

    ifs = (
        f"y{n} = If(c) <then_branch = {body(f't{n}_', then)}, "
        f"else_branch = {body(f'e{n}_', other)}>"
        for n, (then, other) in enumerate(bodies)
    )
    results = ", ".join(f"float[?, ?] y{n}" for n in range(len(bodies)))
    graph = f"(bool c, float[{dims}] x) => ({results}) {{ {' '.join(ifs)} }}"
    return parse(graph, wide=normal(8, 8), narrow=normal(4, 8))


def refusing(*ops):
    def holds(node, *_):
        return any(each.op_type in ops for each in walk.nested_nodes([node]))

    return targets.Compiled(targets.AtEach(holds, refuse))


NEG, ASINH, ATAN = "Neg({})", "Asinh({})", "Atan({})"
TAKEN = {"c": np.array(True), "x": normal(2, 8)}


def test_an_inner_culprit_with_several_holders_is_one_cause_and_no_holder_is_listed():
    model = branches(([NEG, ASINH], [NEG]), ([NEG], [NEG]), ([NEG], [ASINH, NEG]))
    report = tb.bisect(model, TAKEN, target=refusing("Asinh"), workaround=False)
    assert (listed(report), report.is_complete) == ([["t0_1", "e2_0"]], True)
    assert node_names(report) == ["t0_1"] and "inside 'Y0' (If)" in text(report)


def test_an_inner_node_that_has_the_name_of_an_outer_one_is_listed():
    model = branches(([ASINH], [NEG]), ([NEG], [NEG]))
    model.graph.node[1].name = "t0_0"
    report = locate(model, TAKEN, target=refusing("Asinh"))
    assert [x.culprit.op_type for x in report.findings] == ["Asinh"] and report.is_complete


def test_other_ops_with_the_same_message_are_other_causes():
    model = branches(([ASINH], [NEG]), ([NEG], [ATAN]))
    report = locate(model, TAKEN, target=refusing("Asinh", "Atan"))
    assert (listed(report), report.is_complete) == ([["t0_0"], ["e1_0"]], True)


@pytest.mark.parametrize("least", [4, 8])
def test_a_branch_that_needs_other_sizes_is_searched_there_or_named(least):
    model = branches((["MatMul({}, wide)", ASINH], ["MatMul({}, narrow)", ASINH]), dims="2, w")
    profile = {"x": ((2, least), (2, 8), (2, 8))}
    report = locate(model, TAKEN, profile=profile, target=refusing("Asinh"))
    assert listed(report) == [["t0_1", "e0_1"] if least == 4 else ["t0_1"]]
    assert report.is_complete == (least == 4)
    assert ("inside the else branch of 'Y0', which the" in text(report)) == (least == 8)


def test_the_nodes_of_bodies_count_in_the_size_of_a_reproducer():
    target = targets.Compiled(targets.AtEach(targets.is_op("If"), refuse))
    report = locate(branches(([NEG, ASINH], [ATAN])), TAKEN, target=target)
    assert listed(report) == [["Y0"]] and "It has 4 nodes, 3 of them in bodies" in text(report)


def test_a_loop_that_cannot_be_built_without_a_refused_node_is_searched_inside(rtx_1_7):
    report = bisect_case("loop_into_sequence", workaround=False)
    assert (listed(report), report.is_complete) == ([["empty"], ["stack"], ["append"]], True)


def test_a_failure_of_nodes_far_apart_is_found_again_by_its_op():
    """Each fails with a Softplus that lies at another distance. The second Elu follows none."""

    def fails(node, model, _):
        return node.op_type == "Elu" and targets.feeds(model, f"S{node.name[1:]}", node.name)

    lines = []
    for n, distance in enumerate([0, 1, 2, 3]):
        lines.append(f"s{n} = {'Sin' if n == 1 else 'Softplus'}(x) n{n}_0 = Neg(s{n})")
        lines += (f"n{n}_{i + 1} = Abs(n{n}_{i})" for i in range(distance))
        lines.append(f"{'f' if n == 1 else 'e'}{n} = Elu(n{n}_{distance})")
    results = ", ".join(f"float[8] {name}" for name in ("e0", "f1", "e2", "e3"))
    model = parse(f"(float[8] x) => ({results}) {{ {' '.join(lines)} }}".replace("s1", "r1"))
    report = locate(model, target=targets.Compiled(targets.AtEach(fails, refuse)), workers=1)
    assert (listed(report), report.is_complete) == ([["E0", "E2", "E3"]], True)
    assert len(report.findings) == 1


def test_a_cause_says_what_is_wrong_without_what_tensorrt_wraps_it_in(rtx_1_7):
    model = parse(
        """(float[8] x) => (int64[1, n] z, float[8] p, int64 a) {
        z = NonZero(x) p = local.Swirl(x) a = ArgMax <keepdims = 0> (x) }"""
    )
    report = locate(model)
    for line in ("'Z': NonZero plugin", "'P': Plugin not found", "'A': A: at least 2 dimensions"):
        assert line in text(report)
    assert "Error Code" not in text(report) and "Error Code" in text(report.findings[-1])
