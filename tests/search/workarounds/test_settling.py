"""Sizes and Ifs that the profile fixes."""

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import AtEach, is_op
from trt_bisect.graph import walk

# As PyTorch exports squeeze(1), whose result has another rank in each branch.
SQUEEZE = """s = Shape(c) d = Gather(s, one) is_one = Equal(d, one)
    k = If(is_one) <then_branch = a () => (float[?] t) { t = Squeeze(c, axis) },
                    else_branch = b () => (float[?, ?] f) { f = Identity(c) }>"""
ONE = {"one": np.array(1), "axis": [1]}
FIXED = {"x": ((1, 4), (2, 4), (5, 4))}
NO_IF = AtEach(is_op("If"), targets.refuse)


def pooled(rest="y = Neg(k)"):
    graph = f"""(float[n, w] x) => (float[?] y) {{
        c = Slice(x, start, end, axis, step) {SQUEEZE} {rest} }}"""
    return parse(graph, start=[0], end=[99], step=[4], **ONE)


def two_rates():
    """Has a branch for each rate, and each takes only its own width."""
    graph = f"""(float[n, w] x, int64 rate) => (float[?] y) {{ is_high = Equal(rate, high)
        y = If(is_high) <
            then_branch = h () => (float[?] p) {{ c = MatMul(x, wide) {SQUEEZE} p = Neg(k) }},
            else_branch = l () => (float[?] q) {{ m = MatMul(x, narrow) q = Squeeze(m, axis) }}
        > }}"""
    return parse(graph, high=np.array(16), wide=normal(4, 1), narrow=normal(2, 1), **ONE)


def ops(model):
    return {node.op_type for node in walk.every_node(model)}


def has_inner_if(node, *_):
    return [each.op_type for each in walk.nested_nodes([node])].count("If") > 1


def test_an_if_on_a_size_that_the_profile_fixes_is_resolved():
    model = pooled()
    fix = tb.bisect(model, normal(2, 4), profile=FIXED, target=NO_IF, **QUICK).workaround
    assert "Declare what the profile fixes ('x' as ?x4)" in fix.description
    assert not ops(fix.model) & {"If", "Shape"}
    onnx.checker.check_model(fix.model, full_check=True)
    x = normal(5, 4, seed=1)
    np.testing.assert_array_equal(targets.healthy(fix.model, {"x": x}, FIXED)["y"], -x[:, 0])
    assert tb.bisect(fix.model, x, profile=fix.profile, target=NO_IF).verdict == "match"


def test_a_size_that_varies_within_the_profile_is_not_fixed():
    profile = {"x": ((1, 4), (2, 4), (5, 8))}
    model = pooled("flat = Constant <value_ints = [-1]> () y = Reshape(k, flat)")
    assert tb.bisect(model, normal(2, 4), profile=profile, target=NO_IF, **QUICK).workaround is None


def test_a_branch_that_cannot_run_at_those_sizes_is_dropped():
    inputs = {"x": normal(2, 4), "rate": np.array(16)}
    report = tb.bisect(two_rates(), inputs, profile=FIXED, target=NO_IF, **QUICK)
    assert "keep only the then branch of 'Y', whose other branch fails" in text(report)
    assert "If" not in ops(report.workaround.model)
    assert [value.name for value in report.workaround.model.graph.input] == ["x", "rate"]


def test_a_branch_that_can_run_is_kept():
    model = two_rates()
    narrow = next(each for each in model.graph.initializer if each.name == "narrow")
    narrow.CopyFrom(onnx.numpy_helper.from_array(normal(4, 1, seed=1), "narrow"))
    inputs = {"x": normal(2, 4), "rate": np.array(16)}
    target = AtEach(has_inner_if, targets.refuse)
    fix = tb.bisect(model, inputs, profile=FIXED, target=target, **QUICK).workaround
    inputs["rate"] = np.array(8)
    expected, actual = (targets.healthy(x, inputs, FIXED)["y"] for x in (model, fix.model))
    assert actual == pytest.approx(expected)


def test_a_fixed_size_of_a_dynamic_tensor_decides_an_if_with_nothing_declared():
    graph = f"(float[n, 1] c) => (float[?] y) {{ {SQUEEZE} y = Neg(k) }}"
    profile = {"n": (1, 2, 5)}
    fix = tb.bisect(parse(graph, **ONE), profile=profile, target=NO_IF, **QUICK).workaround
    assert fix.description.startswith("Replace 'K' with the branch that it always takes.")


def test_the_real_builder_takes_the_resolved_model(rtx):
    inputs = {"x": normal(2, 4), "rate": np.array(16)}
    report = tb.bisect(two_rates(), inputs, profile=FIXED, **QUICK)
    assert report.verdict == "fails" and "If" not in ops(report.workaround.model)


@pytest.mark.parametrize(("several", "is_dropped"), [("wide", False), ("narrow", True)])
def test_a_branch_is_dropped_only_if_it_fails_on_each_of_its_paths(several, is_dropped):
    """At the sample's one row, the else branch fails either way."""
    graph = f"""(float[n, w] x, bool flag) => (float[?, 1] y) {{ y = If(flag) <
        then_branch = h () => (float[?, 1] p) {{ p = MatMul(x, wide) }},
        else_branch = l () => (float[?, 1] q) {{
            s = Shape(x) d = Gather(s, zero) is_one = Equal(d, one)
            q = If(is_one) <then_branch = a () => (float[?, 1] t) {{ t = MatMul(x, narrow) }},
                else_branch = b () => (float[?, 1] f) {{ m = MatMul(x, {several}) f = Neg(m) }}>
        }}> }}"""
    model = parse(graph, zero=np.array(0), one=np.array(1), wide=normal(4, 1), narrow=normal(2, 1))
    inputs, target = (
        {"x": normal(1, 4), "flag": np.array(True)},
        AtEach(has_inner_if, targets.refuse),
    )
    report = tb.bisect(model, inputs, profile=FIXED, target=target, **QUICK)
    assert ("keep only the then branch of 'Y'" in text(report)) == is_dropped
