import numpy as np
import onnx
import pytest

from tests.models import normal, parse
from tests.rewrites.draws import Drawn, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import applies, checks, known_of, run
from trt_bisect.rewrites import rewritten
from trt_bisect.rewrites.ops import bodies

FUNCTIONS = """
<domain: "local", opset_import: ["" : 17, "local" : 1]>
outer <slope: float = 0.25> (x, y) => (a, b) {
    t = local.inner <slope: float = @slope> (x) a = Add(t, y) b = Neg(t)
}
<domain: "local", opset_import: ["" : 17]>
inner <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
"""


def branch(text):
    return onnx.parser.parse_graph(f"branch () => (result) {{ {text} }}")


@checks(bodies.inline_function)
def test_local_functions(rng):
    functions = parse("(float x) => (y) { y = local.inner(x) }", functions=FUNCTIONS).functions
    x, slope = floats(rng, random_shape(rng, 0)), pick(rng, None, 0.5)
    operands = [fed(rng, x), pick(rng, x, Weight(x))]
    return Drawn("outer", operands, {"slope": slope}, 17, 2, "local", tuple(functions))


@checks(bodies.standard_body)
def test_the_bodies_of_standard_ops(rng):
    x = floats(rng, random_shape(rng, may_be_empty=False))
    return pick(
        rng,
        Drawn("HardSwish", [fed(rng, floats(rng, random_shape(rng)))], opset=pick(rng, 14, 18)),
        Drawn("Mish", [fed(rng, x)], opset=18),
        Drawn("Gelu", [fed(rng, x)], {"approximate": pick(rng, None, "tanh")}, 20),
        Drawn("Elu", [fed(rng, x)], {"alpha": pick(rng, None, 2.0)}, 18),
        Drawn("Softmax", [fed(rng, x)], {"axis": pick(rng, None, 0)}, pick(rng, 13, 17, 18)),
        Drawn("Clip", [fed(rng, x), None, Weight(x.dtype.type(0.5))], opset=18),
        Drawn("RMSNormalization", [fed(rng, x), floats(rng, x.shape[-1], x.dtype)], opset=23),
    )


@checks(bodies.inline_decided_branch, bodies.both_branches)
def test_branches(rng):
    """The harness can only give the If its condition, so the branches compute from that."""
    flag, texts = np.array(rng.random() < 0.5, ndmin=pick(rng, 0, 1)), []
    for op in ("Exp", "Cos"):
        texts.append(branch(f"number = Cast <to = 1> (in0) result = {op}(number)"))
    branches = dict(zip(("then_branch", "else_branch"), texts, strict=True))
    return Drawn("If", [pick(rng, flag, Weight(flag))], branches)


def choice(otherwise, kind="float"):
    return parse(
        f"""(bool flag, {kind}[n, 4] x, {kind}[m, 4] z) => ({kind}[?, ?] y) {{
            y = If(flag) <then_branch = a () => ({kind}[?, 4] t) {{ t = Abs(x) }},
                          else_branch = b () => ({kind}[?, ?] e) {{ e = {otherwise} }}> }}"""
    )


def test_branches_of_one_dynamic_shape_are_merged():
    model = choice("Mul(x, x)")
    merged = rewritten(model, {"Y": bodies.both_branches}, known_of(model))
    assert "If" not in [node.op_type for node in merged.graph.node]
    for flag in (True, False):
        feeds = {"flag": np.array(flag), "x": normal(3, 4), "z": normal(1, 4)}
        np.testing.assert_array_equal(run(merged, feeds), run(model, feeds))


@pytest.mark.parametrize(
    ("otherwise", "kind"),
    [
        ("ReduceMax <axes = [1]> (x)", "float"),
        ("Neg(z)", "float"),
        ("Add(x, z)", "float"),
        ("Div(x, x)", "int32"),
    ],
)
def test_branches_that_may_differ_in_shape_or_fail_are_not_merged(otherwise, kind):
    model = choice(otherwise, kind)
    assert rewritten(model, {"Y": bodies.both_branches}, known_of(model)) == model


def guarded(then, otherwise="Neg(w)"):
    return parse(
        f"""(bool flag, float[n] x, float[1] w, float[4] v, int64[1] at) => (float[?] y) {{
            y = If(flag) <then_branch = a () => (float[?] t) {{ {then} }},
                          else_branch = b () => (float[?] e) {{ e = {otherwise} }}> }}""",
        first=[0],
    )


@pytest.mark.parametrize(
    ("then", "otherwise", "is_safe"),
    [
        ("i = ArgMax(x) t = Cast <to = 1> (i)", "Neg(w)", False),  # x may be empty.
        ("t = Gather(x, first)", "Neg(w)", False),
        ("t = Gather(v, at)", "Neg(w)", False),  # The index may be out of range.
        ("t = Add(x, v)", "Neg(v)", False),  # The flag may say whether x has a length of 4.
        ("t = Add(x, v)", "Mul(x, v)", True),
        ("t = Gather(v, first)", "Neg(w)", True),
        ("i = ArgMax(v) t = Cast <to = 1> (i)", "Neg(w)", True),
        ("t = ReduceSum(x)", "Neg(w)", True),
    ],
)
def test_a_branch_is_merged_only_if_it_runs_where_it_is_not_taken(then, otherwise, is_safe):
    model = guarded(then, otherwise)
    merged = rewritten(model, {"Y": bodies.both_branches}, known_of(model))
    assert ("If" not in [node.op_type for node in merged.graph.node]) == is_safe


@pytest.mark.parametrize(
    "drawn",
    [
        Drawn("Softplus", [np.float32([100])], opset=18),
        Drawn("ReduceLogSumExp", [np.float32([1000])], opset=18),
        Drawn("ReduceL2", [np.float16([300])], opset=18),
        Drawn("LayerNormalization", [normal(1, 8) + 1e4, np.ones(8, "f4")], opset=18),
    ],
    ids=lambda drawn: drawn.op,
)
def test_a_body_that_overflows_or_cancels_is_not_used(drawn):
    assert not applies(bodies.standard_body, drawn)
