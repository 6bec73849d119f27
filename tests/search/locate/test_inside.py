"""Nodes in functions, Ifs, Loops and Scans are checked as closely as those of the main graph."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trt_bisect as tb
from tests import targets
from tests.models import locate, node_names, normal, parse, text
from trt_bisect.graph import Graph, inline, scans, walk

HALF, SHAPE = np.float16, "float16[8, 64]"
X = normal(8, 64).astype(HALF)
LAYERS = "[inner] m = MatMul({}, w) t = Tanh(m) " + " ".join(
    f"m{n} = MatMul({f't{n - 1}' if n else 't'}, v) t{n} = Tanh(m{n})" for n in range(6)
)
LOOP = """{results} = Loop(turns, yes, {start}) <body = b (int64 i, bool go, {shape} h)
    => (bool on, {shape} t5 {scanned}) {{ on = Identity(go) {layers} {extra} }}>"""


def loop(results="z", start="x", scanned="", extra=""):
    parts = {"results": results, "start": start, "scanned": scanned, "extra": extra}
    layers = LAYERS.format("h").replace("m0 = MatMul(t,", "s = Add(t, x) m0 = MatMul(s,")
    return LOOP.format(shape=SHAPE, layers=layers, **parts)


BRANCH = f"""z = If(yes) <then_branch = a () => ({SHAPE} t5) {{ {LAYERS.format("x")} }},
    else_branch = b () => ({SHAPE} n) {{ n = Neg(x) }}>"""
FUNCTIONS = f"""
    <domain: "local", opset_import: ["" : 17]> Block (u, w, v) => (t5) {{ {LAYERS.format("u")} }}
    <domain: "local", opset_import: ["" : 17, "local" : 1]>
    Outer (u, w, v) => (o) {{ r = Relu(u) o = local.Block(r, w, v) }}"""
HOLDERS = {
    "function": "z = local.Block(x, w, v)",
    "nested functions": "z = local.Outer(x, w, v)",
    "if": BRANCH,
    "loop": loop(),
    "scan": f"""rows = Expand(x, three) z = Scan<num_scan_inputs=1,
        body = b ({SHAPE} h, {SHAPE} row) => ({SHAPE} t5)
        {{ s = Add(h, row) {LAYERS.format("s")} }}>(zeros, rows)""",
    "loop from zeros": loop(start="zeros"),
    "loop with a scan output": loop("z, all", "x", f", {SHAPE} seen", "seen = Neg(t5)"),
}


def model_with(holder, turns=30):
    w, v = ((normal(64, 64, seed=n) / 6).astype(HALF) for n in (1, 2))
    graph = f"({SHAPE} x) => ({SHAPE} y) {{ {holder} y = Neg(z) }}"
    weights = {"w": w, "v": v, "turns": np.int64(turns), "yes": True, "zeros": X * 0}
    weights["three"] = [3, 8, 64]
    return parse(graph, functions=FUNCTIONS if "local." in holder else "", **weights)


def off_by(factor):
    """Wherever the node named "inner" is."""

    def target(model, inputs, profile):
        for scope in (*walk.every_graph(model), *model.functions):
            for position, node in enumerate(list(scope.node)):
                if node.name == "inner":
                    result, node.output[0] = node.output[0], "true"
                    scale = numpy_helper.from_array(np.array(factor, HALF))
                    scope.node.insert(
                        position + 1, helper.make_node("Mul", ["true", "k"], [result])
                    )
                    scope.node.insert(0, helper.make_node("Constant", [], ["k"], value=scale))
        return targets.healthy(model, inputs, profile)

    return target


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_small_error_inside_is_traced_to_the_inner_node(holder):
    report = locate(model_with(holder), X, target=off_by(1.02))
    assert (report.verdict, report.culprit.name, node_names(report)) == (
        "wrong",
        "inner",
        ["inner"],
    )
    assert [cause.nodes for cause in report.causes] == [["inner"]]
    assert json.loads(report.to_json())["findings"][0]["inside"]["name"] == "Z"
    assert "at 'inner' (MatMul), inside 'Z'" in text(report)


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_healthy_one_is_a_match(holder):
    report = tb.bisect(model_with(holder, turns=3), X, target=targets.healthy)
    assert (report.verdict, report.is_complete) == ("match", True), report


def test_a_large_error_is_traced_too_and_reduced():
    report = tb.bisect(model_with(HOLDERS["function"]), X, target=off_by(-3))
    assert [each.culprit.name for each in report.findings] == ["inner"]
    assert not report.reproducer.model.functions and report.findings[0].is_minimal


def test_a_fault_that_only_inlining_brings_out_does_not_count():
    def target(model, inputs, profile):
        spoilt = off_by(-3) if targets.find(model, "inner") else targets.healthy
        return spoilt(model, inputs, profile)

    assert tb.bisect(model_with(HOLDERS["if"]), X, target=target).verdict == "match"


@pytest.mark.parametrize(
    "ways",
    [
        "",
        ", scan_input_axes=[1], scan_output_axes=[-1]",
        ", scan_input_directions=[1], scan_output_directions=[1], scan_output_axes=[1]",
    ],
)
def test_a_scan_is_the_same_as_a_loop(ways):
    model = parse(
        f"""(float[4, 4, 3] x) => (float[4, 3] last, float[?, ?, ?] all) {{
        last, all = Scan<num_scan_inputs=1{ways}, body = b (float[4, 3] h, float[4, 3] row)
        => (float[4, 3] n, float[4, 3] o) {{ s = Add(h, row) n = Tanh(s) o = Neg(n) }}>
        (start, x) }}""",
        start=normal(4, 3, seed=1),
    )
    inputs = {"x": normal(4, 4, 3)}
    expected = targets.healthy(model, inputs, None)
    scans.scan_as_loop(model.graph.node[0], model, {"all": 3})
    inline.peel_turn("LAST", 2, 4, model)
    actual = targets.healthy(model, inputs, None)
    assert all(np.array_equal(x, actual[name]) for name, x in expected.items())


def test_a_loop_that_ends_in_padding_is_checked_at_another_turn():
    model = parse(
        f"""(float16[30, 8, 64] x) => ({SHAPE} y) {{ y = Loop(turns, yes, zeros) <body = b (int64 i,
        bool go, {SHAPE} h) => (bool on, {SHAPE} t) {{ on = Identity(go) row = Gather(x, i)
        [inner] m = MatMul(row, w) s = MatMul(h, w) a = Add(m, s) t = Tanh(a) }}> }}""",
        w=(normal(64, 64) / 12).astype(HALF),
        turns=np.int64(30),
        yes=True,
        zeros=X * 0,
    )
    x = normal(30, 8, 64).astype(HALF)
    x[-3:] = 0
    assert locate(model, x, target=off_by(1.02)).culprit.name == "inner"


@pytest.mark.parametrize(("turn", "turns"), [(0, 1), (1, 2), (0, 5), (2, 5), (4, 5)])
def test_peeling_a_turn_changes_no_result(turn, turns):
    extra = "number = Cast<to=10>(i) seen = Add(t5, number)"
    model = model_with(loop("z, all", "x", f", {SHAPE} seen", extra), turns)
    model.graph.output.append(helper.make_tensor_value_info("all", 10, ["n", 8, 64]))
    expected = targets.healthy(model, {"x": X}, None)
    (numbers,) = targets.healthy(inline.count_turns(Graph(model), 0), {"x": X}, None).values()
    inline.peel_turn("Z", turn, len(numbers), model)
    onnx.checker.check_model(model, full_check=True)
    actual = targets.healthy(model, {"x": X}, None)
    assert all(np.allclose(x, actual[name], atol=0.01) for name, x in expected.items())
