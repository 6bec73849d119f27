"""Reproducers are reduced until nothing more can go, and keep their fault."""

import hashlib
import itertools
import os
import random
import time

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from tests import targets
from tests.models import bisect_case, chain, node_names, normal, parse, text
from tests.search.locate.test_properties import assert_reproduces, float_nodes, shows
from tests.targets import Planted
from trt_bisect.graph import walk
from trt_bisect.search.minimise import Minimiser
from trt_bisect.trials.schedule import ONE_AT_A_TIME

SEEDS = range(int(os.environ.get("TRT_BISECT_SEEDS", "4")))


def reduce(*arguments, **options):
    return tb.bisect(*arguments, workaround=False, **options)


def shapes(report):
    weights = {each.name: tuple(each.dims) for each in report.reproducer.model.graph.initializer}
    return weights | {name: array.shape for name, array in report.reproducer.inputs.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_nodes_between_the_two_that_matter_are_bypassed(seed):
    model, inputs, profile = random_graph(seed + 5000, dynamic=seed % 2, structures=True)
    names = [node.name for node in float_nodes(model)]
    pairs = [(a, b) for a in names for b in names if a != b and targets.feeds(model, a, b)]
    random.Random(seed).shuffle(pairs)
    first, second = next(x for x in pairs if shows(targets.downstream(*x), model, inputs, profile))
    target = targets.downstream(first, second, effect=targets.refuse if seed % 3 == 2 else None)
    before = model.SerializeToString()
    report = reduce(model, inputs, profile=profile, target=target)
    assert model.SerializeToString() == before
    assert report.culprit.name == second, report
    assert report.findings[0].is_minimal
    assert {first, second} <= set(node_names(report)) <= {node.name for node in model.graph.node}
    assert len(node_names(report)) <= 5, report  # A change of rank or type may have to stay.
    onnx.checker.check_model(report.reproducer.model, full_check=True)
    if report.verdict == "wrong":
        assert_reproduces(target, report)


def test_a_long_chain_is_reduced_in_few_builds():
    report = reduce(chain(120), target=targets.downstream("T1", "T118"))
    assert node_names(report) == ["T1", "T118"]
    assert set(shapes(report).values()) == {(1, 1)}
    assert report.builds <= 112
    assert "No single node can be removed" in text(report)


def test_exported_shape_arithmetic_goes_and_the_shape_stays_dynamic():
    model = parse(
        """(float[1, 4, h, w] x) => (float[1, h, w, 4] y) {
        s = Shape(x) h = Gather(s, two) w = Gather(s, three) area = Mul(h, w)
        flat_size = Concat<axis=0>(lead, area) flat = Reshape(x, flat_size)
        tokens = Transpose<perm=[0, 2, 1]>(flat) mixed = MatMul(tokens, m) soft = Softmax(mixed)
        s2 = Shape(x) h2 = Gather(s2, two) w2 = Gather(s2, three)
        size = Concat<axis=0>(one, h2, w2, four) y = Reshape(soft, size) }""",
        lead=[1, 4], one=[1], two=[2], three=[3], four=[4], m=normal(4, 4),
    )  # fmt: skip

    def when(model, profile):
        return targets.feeds(model, "FLAT", "Y") and len(profile or ()) and _both_vary(profile)

    def _both_vary(profile):
        return any(
            len(low) == 4 and low[2] < high[2] and low[3] < high[3]
            for low, _, high in profile.values()
        )

    profile = {"x": ((1, 4, 16, 16), (1, 4, 32, 32), (1, 4, 32, 32))}
    report = reduce(model, normal(1, 4, 32, 16), profile=profile, target=Planted("Y", when))
    assert report.culprit.name == "Y"
    assert len(node_names(report)) <= 4, report
    assert max(report.reproducer.profile["x"][2][2:]) == 2
    assert report.reproducer.inputs["x"].size <= 8


def test_the_heads_of_an_attention_go_together():
    needed = ["flat", "tokens", "q", "k", "v", "k_swap", "scores", "softmax", "context", "image"]
    pairs = [("tokens", x) for x in "qkv"] + [("q", "scores"), ("k", "k_swap"), ("v", "context")]
    pairs += [("flat", "tokens"), *itertools.pairwise(needed[5:])]

    def when(model, profile):
        return bool(profile) and all(targets.feeds(model, *each) for each in pairs)

    def without_heads(model, profile):
        """As on TensorRT 8.5, a Reshape that is left before the culprit shows the fault itself."""
        has_heads = any(targets.find(model, x) for x in ("q_heads", "k_heads", "v_heads"))
        return not has_heads and all(targets.find(model, x) for x in needed[:-1])

    target = Planted("image", when, base=Planted("unfold", without_heads))
    report = bisect_case("dynamic_hw_attention", target=target, workaround=False)
    assert node_names(report) == needed


def test_tied_dimensions_shrink_together_to_the_size_that_the_fault_needs():
    model = parse(
        """(float[4, 32, 20, 20] x) => (float[4, 32, 20, 20] y)
        { c = Conv<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x, w, b) y = Neg(c) }""",
        w=normal(32, 32, 3, 3),
        b=normal(32),
    )
    wide = Planted("C", lambda model, _: model.graph.initializer[0].dims[1] >= 5)
    report = reduce(model, target=wide)
    assert shapes(report) == {"x": (1, 5, 1, 1), "w": (1, 5, 3, 3), "b": (1,)}
    assert "of 51200 elements" in text(report)  # The figures are still those of the real model.
    assert shapes(reduce(model, target=wide, shrink_tensors=False))["w"] == (32, 32, 3, 3)


def test_tables_and_reshape_targets_shrink():
    model = parse(
        "(int64[6] ids) => (float[6, 4, 16] y) { e = Gather(table, ids) y = Reshape(e, size) }",
        table=normal(1000, 64),
        size=[6, 4, 16],
    )
    report = reduce(model, target=targets.fused("E", "Y"))
    assert shapes(report) == {"ids": (1,), "table": (1, 1), "size": (3,)}


def test_the_values_that_bring_out_the_fault_are_kept():
    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        return {name: np.where(np.abs(y) > 50, 0, y) for name, y in results.items()}

    x = normal(40, 30)
    x[27, 11] = 99
    report = reduce(chain(1, "40, 30"), x, target=target)
    assert report.reproducer.inputs["x"].tolist() == [[99]]


BODIES = {
    "If": """(float[4] x, bool c) => (float[4] y) { a = Neg(x) r = If(c) <
        then_branch = t () => (float[4] t3) { t1 = Abs(a) [BAD] t2 = Sin(t1) t3 = Neg(t2) },
        else_branch = e () => (float[4] e2) { e1 = Cos(a) e2 = Neg(e1) } > y = Neg(r) }""",
    "Loop": """(float[4] x, bool c) => (float[4] y) <int64 n = {3}> { a = Neg(x) r = Loop(n, c, a) <
        body = b (int64 i, bool go, float[4] v) => (bool on, float[4] t3)
        { on = Identity(go) t1 = Abs(v) [BAD] t2 = Sin(t1) t3 = Neg(t2) } > y = Neg(r) }""",
}


def wrong_sine(only_nested):
    def target(model, inputs, profile):
        for node in walk.every_node(model):
            if node.name == "BAD" and not (only_nested and targets.find(model, "BAD")):
                node.op_type = "Exp"
        return targets.healthy(model, inputs, profile)

    return target


@pytest.mark.parametrize("op", BODIES)
def test_a_fault_in_a_body_is_traced_into_it(op):
    inputs = {"x": normal(4), "c": np.array(True)}
    report = reduce(parse(BODIES[op]), inputs, target=wrong_sine(only_nested=False))
    assert node_names(report) == [report.culprit.name] == ["BAD"]
    assert f"at 'BAD' (Sin), inside 'R' ({op})" in text(report)


@pytest.mark.parametrize("op", BODIES)
def test_a_body_that_the_fault_needs_is_thinned(op):
    inputs = {"x": normal(4), "c": np.array(True)}
    report = reduce(parse(BODIES[op]), inputs, target=wrong_sine(only_nested=True))
    assert report.culprit.name == "R"
    ops = [node.op_type for node in walk.every_node(report.reproducer.model)]
    assert sorted(ops) == sorted([op, "Identity", "Sin"])
    onnx.checker.check_model(report.reproducer.model, full_check=True)


def test_an_edit_that_makes_a_loop_endless_is_refused():
    model = parse(
        """(float x) => (float y) <bool yes = {1}, float one = {1}, float limit = {4.5}>
        { y = Loop("", yes, x) < body = b (int64 i, bool go, float v) => (bool on, float next)
        { next = Add(v, one) on = Less(next, limit) } > }"""
    )
    report = reduce(model, np.float32(0), target=Planted("Y"), shrink_tensors=False)
    assert (report.verdict, report.culprit.name) == ("wrong", "Y")
    assert_reproduces(Planted("Y"), report)


def test_reducing_does_not_drift_to_another_fault():
    """With the Abs bypassed the fault is gone, and a NaN brings out an undefined result."""
    model = parse("(float[8] x) => (float[8] y) { n = Neg(x) a = Abs(n) r = Sqrt(a) y = Relu(r) }")

    def target(model, inputs, profile):
        needs = all(targets.feeds(model, name, "Y") for name in "NAR")
        results = (Planted("Y") if needs else targets.healthy)(model, inputs, profile)
        return {name: np.where(np.isnan(y), 7, y) for name, y in results.items()}

    report = reduce(model, np.abs(normal(8)), target=target)
    assert (report.verdict, node_names(report)) == ("wrong", ["N", "A", "R", "Y"])


def test_a_failure_too_wide_to_cut_gets_its_culprit_by_edits():
    report = reduce(chain(16), target=targets.downstream("T1", "T14", effect=targets.refuse))
    assert (report.culprit.name, node_names(report)) == ("T14", ["T1", "T14"])


def test_a_limit_on_builds_keeps_the_best_so_far():
    target, found = targets.downstream("T1", "T58"), []
    for builds in (1, 45, 77, 87):
        report = reduce(chain(60), target=target, max_builds=builds)
        assert (report.builds, report.verdict) == (builds, "wrong")
        assert not report.findings[0].is_minimal
        assert f"reached max_builds={builds}" in text(report)
        assert_reproduces(target, report)
        found.append((len(node_names(report)), report.culprit and report.culprit.name))
    assert found == [(60, None), (58, None), (58, "T58"), (2, "T58")]


def test_each_pass_is_credited_with_its_own_builds_and_gains():
    report = reduce(chain(8), target=targets.downstream("T1", "T6"))
    counts = report._counts
    assert set(+counts.gains) == {"bisect_both_ends", "bypass_alike", "shrink_all_dimensions"}
    assert all(counts.builds[name] >= gains for name, gains in counts.gains.items())
    assert counts.builds["bypass_alike"] > 0 and counts.builds.total() < report.builds


def test_a_limit_on_seconds_ends_a_build_that_hangs():
    started = time.monotonic()
    report = tb.bisect(chain(), target=Planted("T1", effect=targets.hang), max_seconds=2)
    assert (report.verdict, report.culprit) == ("inconclusive", None)
    assert time.monotonic() - started < 300  # It would hang for 600.


@pytest.mark.parametrize("limit", [{"max_builds": 0}, {"max_builds": 1.5}, {"max_seconds": -1}])
def test_bad_limits(limit):
    with pytest.raises(tb.BisectError, match=f"{next(iter(limit))} is .* Give a positive"):
        tb.bisect(chain(), target=targets.healthy, **limit)


@pytest.mark.parametrize("seed", range(20))
def test_runs_take_every_item_that_can_go(seed):
    rng = random.Random(seed)
    items = range(rng.randrange(200))
    stuck, taken, calls = {each for each in items if rng.random() < seed / 20}, [], []

    def attempt(run):
        calls.append(run)
        return run if stuck.isdisjoint(run) else None

    length = rng.choice([1, len(items)])
    assert Minimiser(ONE_AT_A_TIME, attempt).in_runs(items, taken.extend, length) == len(calls)
    assert taken == [each for each in items if each not in stuck]
    assert len(calls) <= 16 + min(2 * len(items), 16 * len(stuck))


def test_the_culprit_is_never_made_a_constant():
    model = parse(
        "(float[4] x) => (float[4] y) { a = Add(x, w) b = Mul(a, w) y = Neg(b) }", w=normal(4)
    )
    report = reduce(model, target=targets.fused("B", "Y"))
    assert node_names(report) == ["B", "Y"]
    assert list(report.reproducer.inputs) == ["a"]


def test_a_branch_that_never_ran_is_not_blamed():
    model = parse(
        """(float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = t () => (float[4] a) { [NEVER] a = Sin(x) },
        else_branch = e () => (float[4] b) { [BAD] b = Sin(x) } > }"""
    )

    def target(model, inputs, profile):
        for node in walk.every_node(model):
            node.op_type = node.op_type.replace("Sin", "Exp")
        return targets.healthy(model, inputs, profile)

    assert (
        reduce(model, {"x": normal(4), "c": np.array(False)}, target=target).culprit.name == "BAD"
    )


def test_a_fault_that_goes_with_fixed_shapes_is_not_traded_for_one_at_a_fixed_size():
    def when(model, profile):
        dims = model.graph.input[0].type.tensor_type.shape.dim
        return (
            any(low[0] == 1 for low, _, _ in profile.values())
            if profile
            else dims[0].dim_value == 1
        )

    profile = {"x": ((1, 8), (2, 8), (4, 8))}
    report = reduce(chain(1, "n, 8"), normal(3, 8), profile=profile, target=Planted("T0", when))
    assert report.reproducer.profile == {"x": ((1, 1), (1, 1), (2, 1))}
    assert shapes(report) == {"x": (2, 1)} and "goes away with fixed shapes" in text(report)


def test_a_shape_tensor_keeps_its_length():
    model = parse("(float[1, 1] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }")
    inputs, profile = {"x": normal(1, 1), "s": np.array([3, 5])}, {"s": ((1, 1), (2, 2), (8, 8))}
    target = Planted("Y", lambda _, profile: targets.is_dynamic(profile))
    assert reduce(model, inputs, profile=profile, target=target).reproducer.profile == profile


def test_an_error_in_a_later_step_loses_nothing(monkeypatch, caplog):
    monkeypatch.setattr("trt_bisect.search.reduce.tensors.shrink_dimensions", lambda _: 1 / 0)
    report = tb.bisect(chain(6), target=targets.fused("T1", "T2"))
    assert (report.culprit.name, node_names(report)) == ("T2", ["T1", "T2"])
    assert "Reducing stopped early, on ZeroDivisionError" in text(report)
    assert report.workaround
    caplog.clear()


def test_reducing_refuses_a_fault_that_an_edit_brought_out():
    def needs_both(model, _):
        return targets.feeds(model, "T1", "T7") and targets.feeds(model, "T7", "T8")

    def has_lost_the_middle(model, _):
        return targets.find(model, "T7").input[0] == "t1"

    target = Planted("T8", needs_both, base=Planted("T7", has_lost_the_middle))
    report = reduce(chain(9), target=target)
    assert (report.culprit.name, report.findings[0].is_minimal) == ("T8", True)
    assert len(node_names(report)) == 4


def test_reducing_starts_over_when_its_result_fails_the_controls():
    """With T2 bypassed, marking brings out a fault in T1, which would then take the blame."""

    def target(model, inputs, profile):
        if not targets.feeds(model, "T1", "T7"):
            return targets.healthy(model, inputs, profile)
        moves = "t1" in targets.outputs(model) and not targets.find(model, "T2")
        return Planted("T1" if moves else "T7")(model, inputs, profile)

    report = reduce(chain(9), target=target)
    assert (report.culprit.name, node_names(report)) == ("T7", ["T1", "T2", "T7"])
    assert report.findings[0].is_minimal


def test_the_tensors_of_a_failure_shrink_when_its_nodes_may_not():
    target = targets.fused("T1", "T2", effect=targets.refuse)
    report = reduce(chain(4), target=target, shrink_nodes=False)
    assert (report.culprit.name, set(shapes(report).values())) == ("T2", {(1, 1)})


def test_a_stopped_search_keeps_a_wrong_subgraph_of_a_model_whose_outputs_agree():
    model = parse("(float[8] x) => (float[8] y) { a = Exp(x) b = Neg(a) y = Relu(b) }")
    report = reduce(model, target=Planted("A"), max_builds=4)
    assert (report.verdict, report.culprit, node_names(report)) == ("inconclusive", None, ["A"])
    assert "A subgraph gave wrong values" in text(report)
    assert_reproduces(Planted("A"), report)


@pytest.mark.parametrize("limit", [None, 20])
@pytest.mark.parametrize("plant", [targets.fused, targets.downstream])
def test_the_report_says_when_the_error_may_begin_before_the_culprit(plant, limit):
    report = reduce(chain(4), target=plant("T1", "T2"), max_builds=limit)
    assert report.culprit.name == "T2"
    assert ("may begin in a node before it" in text(report)) == (plant is targets.fused)


def test_an_earlier_stage_is_minimal_too_if_the_last_only_failed_by_luck(tmp_path):
    def when(model, profile):
        needs_t1 = targets.find(model, "T2") and not targets.find(model, "T1")
        if needs_t1 or not targets.feeds(model, "T0", "T3"):
            return False
        if [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim] == [2, 8]:
            return True
        seen = tmp_path / hashlib.sha256(model.SerializeToString()).hexdigest()
        return not seen.exists() and not seen.touch()

    report = reduce(chain(4), target=targets.Planted("T3", when), workers=1)
    assert (node_names(report), report.findings[0].is_minimal) == (["T0", "T3"], True)
