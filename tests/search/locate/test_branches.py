"""A branch that the user's inputs do not take is checked too, for values and for blockers."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import locate, normal, parse, text
from trt_bisect.graph import walk

X = np.abs(normal(16))


def branching(condition, other="[inner] v = Softsign(a)", inputs="", taken="u = Tanh(a)"):
    graph = f"""(float[n] x {inputs}) => (float[n] y) {{ a = Sin(x) {condition}
        z = If(c) <then_branch = t () => (float[n] u) {{ {taken} }},
        else_branch = e () => (float[n] v) {{ {other} }}> y = Neg(z) }}"""
    numbers = {"zero": np.float32(0), "far": np.float32(-1e3), "twenty": np.array(20)}
    return parse(graph, yes=True, once=np.array(1), **numbers)


BY_SIGN = "total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)"
NEVER = "total = ReduceSum<keepdims=0>(x) c = Greater(total, far)"
BY_PEAK = "size = Abs(x) peak = ReduceMax<keepdims=0>(size) c = Greater(peak, zero)"
FROM_A_SEQUENCE = "q = SequenceAt(list, once) [inner] v = Softsign(q)"
NESTED = """s = ReduceMin<keepdims=0>(a) d = Greater(s, far) {} = If(d) <
    then_branch = p () => (float[n] o) {{ o = Cos(a) }},
    else_branch = q () => (float[n] w) {{ [inner] w = Softsign(a) }}>"""
IN_A_LOOP = f"""u = Loop(once, yes, a) <body = b (int64 i, bool go, float[n] h)
    => (bool on, float[n] g) {{ on = Identity(go) {NESTED.format("k")} g = Add(h, k) }}>"""
CASES = {
    "a flag": (branching("", inputs=", bool c"), {"x": X, "c": np.array(True)}, True),
    "the data": (branching(BY_SIGN), X, True),
    "a size": (branching("size = Size(x) c = Less(size, twenty)"), X, True),
    "one size": (branching("size = Size(x) d = Equal(size, twenty) c = Not(d)"), X, False),
    "a multiple": (
        branching("size = Size(x) left = Mod(size, twenty) c = Cast<to=9>(left)"),
        X,
        False,
    ),
    "out of reach": (branching(NEVER), X, False),
    "by zeros, which hide it": (branching(BY_PEAK), X, False),
    "with a sequence": (
        branching(f"list = SequenceConstruct(x, a) {NEVER}", FROM_A_SEQUENCE),
        X,
        False,
    ),
    "in the other branch": (branching(BY_SIGN, NESTED.format("v")), X, False),
    "in a loop": (branching("c = Identity(yes)", "v = Neg(a)", taken=IN_A_LOOP), X, False),
}


@pytest.mark.parametrize(("model", "inputs", "can_be_reached"), CASES.values(), ids=CASES)
def test_a_fault_in_the_other_branch_is_traced(model, inputs, can_be_reached):
    options = {"profile": {"n": (8, 16, 32)}}
    report = locate(model, inputs, target=targets.scaling("Softsign"), **options)
    assert (report.verdict, report.culprit.name) == ("wrong", "inner")
    assert "inside 'Z'" in text(report)
    assert ("it was checked as a subgraph" in text(report)) != can_be_reached
    healthy = tb.bisect(model, inputs, target=targets.healthy, **options)
    assert (healthy.verdict, healthy.is_complete) == ("match", True)


def test_both_branches_are_listed_and_mended():
    model = branching(BY_SIGN, "[inner] v = Softplus(a)", taken="[first] u = Softplus(a)")
    report = tb.bisect(model, X, target=targets.scaling("Softplus"), shrink_tensors=False)
    assert [each.culprit.name for each in report.findings] == ["first", "inner"]
    assert "Softplus" not in [node.op_type for node in walk.every_node(report.workaround.model)]


def test_branches_that_name_their_tensors_alike_are_both_listed():
    model = branching(NEVER, "[inner] v = Softplus(a)", taken="[first] u = Softplus(a)")
    for body in walk.bodies(targets.find(model, "Z")):
        body.node[0].output[0] = body.output[0].name = "u"
    report = locate(model, X, target=targets.scaling("Softplus"))
    assert [each.culprit.name for each in report.findings] == ["first", "inner"]


def test_a_built_engine_leaves_a_branch_that_no_input_reaches_unchecked():
    report = tb.bisect(branching(NEVER), X, target=targets.BuiltEngine(targets.healthy))
    assert report.verdict == "unchecked" and "the else branch of 'Z'" in text(report)


def test_no_workaround_rests_on_samples_that_miss_the_branch():
    report = tb.bisect(branching(NEVER), X, target=targets.scaling("Softsign"))
    assert report.workaround is None and "Run 'Z' on ONNX Runtime" in report.fallback.description


@pytest.mark.parametrize(
    ("condition", "options"), [("c = Identity(yes)", {}), (BY_SIGN, {"shapes": []})]
)
def test_a_branch_that_can_never_run_or_is_not_asked_for_does_not_count(condition, options):
    report = tb.bisect(branching(condition), X, target=targets.scaling("Softsign"), **options)
    assert report.verdict == "match"


def test_a_branch_that_cannot_be_run_is_unchecked():
    graph = """(float[16] x) => (float[1] y) { k = Greater(x, high) s = Compress<axis=0>(x, k)
        n = Size(s) c = Greater(n, none) y = If(c) <
        then_branch = t () => (float[1] u) { i = ArgMax(s) u = Cast<to=1>(i) },
        else_branch = e () => (float[1] v) { v = Identity(minus) }> }"""
    model = parse(graph, high=np.float32(9), none=np.array(0), minus=np.float32([-1]))
    report = tb.bisect(model, X, target=targets.healthy)
    assert report.verdict == "unchecked" and "the then branch of 'Y' was not checked" in text(
        report
    )
    assert tb.bisect(model, [X, X + 9], target=targets.healthy).verdict == "match"


def test_the_body_of_a_loop_that_makes_no_turn_is_checked():
    graph = """(float[16] x, int64 turns) => (float[16] y) { y = Loop(turns, yes, x) <body = b
        (int64 i, bool go, float[16] h) => (bool on, float[16] g)
        { on = Identity(go) [inner] g = Softsign(h) }> }"""
    inputs = {"x": X, "turns": np.array(0)}
    report = locate(parse(graph, yes=True), inputs, target=targets.scaling("Softsign"))
    assert (report.verdict, report.culprit.name) == ("wrong", "inner")


@pytest.mark.parametrize(
    ("shapes", "verdict"), [(None, "unchecked"), ([{"x": (20,)}], "wrong"), ([], "match")]
)
def test_a_branch_that_fits_only_an_untested_size_is_unchecked(shapes, verdict):
    condition = "size = Size(x) d = Equal(size, twenty) c = Not(d)"
    other = "to = Constant<value_ints=[20]>() r = Reshape(a, to) [inner] v = Softsign(r)"
    options = {"profile": {"n": (8, 16, 32)}, "target": targets.scaling("Softsign")}
    assert locate(branching(condition, other), X, shapes=shapes, **options).verdict == verdict


def test_a_size_outside_the_profile_takes_no_branch():
    model = branching("size = Size(x) d = Equal(size, twenty) c = Not(d)")
    report = tb.bisect(model, X, profile={"n": (8, 16, 18)}, target=targets.scaling("Softsign"))
    assert report.verdict == "match"


def test_a_branch_that_only_a_later_turn_takes_is_checked():
    graph = """(float[16] x, int64 turns) => (float[16] y) { y = Loop(turns, yes, x) <body = b
        (int64 i, bool go, float[16] h) => (bool on, float[16] g)
        { on = Identity(go) c = Less(i, five) g = If(c) <
        then_branch = t () => (float[16] u) { u = Neg(h) },
        else_branch = e () => (float[16] v) { [inner] v = Softsign(h) }> }> }"""
    model, inputs = parse(graph, yes=True, five=np.array(5)), {"x": X, "turns": np.array(3)}
    report = locate(model, inputs, target=targets.scaling("Softsign"))
    assert (report.verdict, report.culprit.name) == ("wrong", "inner")


def test_an_output_that_is_always_empty_is_unchecked():
    graph = "(float[16] x) => (float[k] y) { k = Greater(x, high) s = Compress(x, k) y = Tanh(s) }"
    model, target = parse(graph, high=np.float32(9)), targets.healthy
    report = tb.bisect(model, X, target=target)
    assert report.verdict == "unchecked" and "'y' is empty for every input" in text(report)
    assert tb.bisect(model, [X, X + 9], target=target).verdict == "match"
    assert tb.bisect(model, X, shapes=[], target=target).verdict == "match"


def refusing(*ops):
    def target(model, inputs, profile):
        for node in (node for node in walk.every_node(model) if node.op_type in ops):
            raise RuntimeError(f"no kernel for {node.op_type}")
        return targets.healthy(model, inputs, profile)

    return target


SCAN = """(float[4, 4] x) => (float[4, 4] y) { y = Scan<num_scan_inputs=1, body = b (float[4] row)
    => (float[4] o) { [first] t = Tanh(row) [inner] o = Softsign(t) }>(x) }"""


@pytest.mark.parametrize(
    ("model", "x"),
    [(branching(BY_SIGN, taken="[first] u = Tanh(a)"), X), (parse(SCAN), X.reshape(4, 4))],
    ids=["If", "Scan"],
)
def test_each_blocker_in_a_node_is_listed(model, x):
    report = locate(model, x, target=refusing("Tanh", "Softsign"))
    assert sorted(each.culprit.name for each in report.findings) == ["first", "inner"]
    assert report.is_complete


def test_real_blockers_in_both_branches(rtx):
    model = branching(
        BY_SIGN, "[inner] v = Unique(a)", taken="[first] i = NonZero(a) u = Cast<to=1>(i)"
    )
    report = tb.bisect(model, X, workaround=False)
    assert {each.culprit.op_type for each in report.findings} == {"Unique", "NonZero"}
