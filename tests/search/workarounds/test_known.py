"""A rewrite is told only what holds at every input."""

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import normal, parse
from tests.search.workarounds.deciding import run_in_turn
from trt_bisect.graph import Graph, proved, walk
from trt_bisect.judge import Reference
from trt_bisect.rewrites import inside, rewritten
from trt_bisect.rewrites.ops.reductions import reduce_with_sum
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.subgraph.known import known_of
from trt_bisect.trials.runner import Runner

INPUTS = {"x": normal(2, 3), "n": np.array(1), "flag": np.array(True)}


def model_of(nodes):
    graph = f"(float[2, 3] x, int64 n, bool flag) => (float[?, ?] y) {{ {nodes} }}"
    return parse(graph, yes=True, zero=np.float32(0), front=[0], row=normal(1, 3))


def facts(model):
    with Runner(tb.OnnxRuntime()) as runner:
        return known_of(Cutter(Graph(model), INPUTS, [], Reference(runner)))


def loop(step, start="x", result="y"):
    return f"""{result} = Loop(n, yes, {start}) <body = turn (int64 i, bool go, float[2, 3] a)
        => (bool on, float[?, ?] z) {{ on = Identity(go) {step} }}>"""


def branches(then, otherwise, declared="float[?, ?]"):
    return f"""y = If(flag) <then_branch = a () => ({declared} r) {{ {then} }},
        else_branch = b () => ({declared} r) {{ {otherwise} }}>"""


SELECTED = "m = Greater(x, zero) at = NonZero(m) "


@pytest.mark.parametrize(
    ("nodes", "dims"),
    [
        (loop("z = Sin(a)"), (2, 3)),
        (loop("z = Concat <axis = 0> (a, row)"), (None, 3)),
        (loop("z = Unsqueeze(a, front)"), None),
        (loop("z = Concat <axis = 0> (a, row)", result="t") + loop("z = Sin(a)", "t"), (None, 3)),
        (branches("r = Sin(x)", "r = Cos(x)"), (2, 3)),
        (
            branches("r = Sin(x)", SELECTED + "r = Cast <to = 1> (at)", "float[2, 3]"),
            (2, None),
        ),
        (
            """y = Scan(x) <num_scan_inputs = 1, body = each (float[3] e) => (float[3] o) {
                m = Greater(e, zero) k = Or(m, yes) o = Compress <axis = 0> (e, k) }>""",
            (2, None),
        ),
        (SELECTED + "f = Cast <to = 1> (at) y = Squeeze(f)", None),
        ("s = Shape(x) t = Abs(s) y = Reshape(x, t)", (2, 3)),
    ],
)
def test_a_size_is_known_only_if_no_input_can_change_it(nodes, dims):
    assert facts(model_of(nodes)).type("y").dims == dims


def test_sibling_bodies_that_share_a_name_keep_their_own_shapes():
    model = model_of(branches("t = Sin(x) r = Neg(t)", "t = Sin(row) r = Add(t, x)"))
    found = proved.infer(model)
    assert [found[proved.scope("", 0, n) + "t"].dims for n in (0, 1)] == [(2, 3), (1, 3)]


def test_a_rewrite_in_a_body_does_not_take_the_size_that_it_declares():
    model = model_of(
        loop("m = ReduceMean <axes = [0]> (a) s = Add(m, row) z = Concat <axis = 0> (a, s)")
    )
    patched = rewritten(model, {"Y": inside(reduce_with_sum, "ReduceMean")}, facts(model))
    assert "ReduceMean" not in [node.op_type for node in walk.every_node(patched)]
    later = INPUTS | {"n": np.array(4)}
    np.testing.assert_allclose(*(run_in_turn([x], later)["y"] for x in (patched, model)), 1e-5)
    # A runtime that optimises would fold the new Shape node from that size.
    state = walk.nested_graphs(patched.graph)[1].input[2]
    assert [dim.dim_value for dim in state.type.tensor_type.shape.dim] == [0, 3]
