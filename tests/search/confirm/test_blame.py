"""No innocent node is blamed."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, node_names, normal, parse, text
from tests.targets import Planted


def counter(path):
    """Counts calls across worker processes."""

    def count():
        with path.open("a") as file:
            file.write(".")
        return path.stat().st_size

    return count


def raising(message):
    def effect():
        raise RuntimeError(message)

    return effect


def marked_and_read(name):
    """A fault that marking causes."""
    return lambda model, _: (
        name in targets.outputs(model) and any(name in node.input for node in model.graph.node)
    )


@pytest.mark.parametrize(
    "when", [marked_and_read("t1"), lambda model, _: "t1" in targets.outputs(model)]
)
def test_a_fault_that_only_marking_or_cutting_causes_is_no_verdict(when):
    report = tb.bisect(chain(6), target=Planted("T1", when))
    assert (report.verdict, report.culprit) == ("match", None), report
    assert "do not count against it" in text(report)


@pytest.mark.parametrize(
    "when", [marked_and_read("t1"), lambda model, _: "t1" in targets.outputs(model)]
)
def test_the_marked_run_points_to_the_wrong_node(when):
    report = tb.bisect(chain(8), target=Planted("T1", when, base=targets.fused("T4", "T5")))
    assert [finding.culprit.name for finding in report.findings] == ["T5"], report
    assert node_names(report) == ["T4", "T5"]


def test_a_reader_that_the_fault_needs_is_not_the_culprit():
    report = tb.bisect(chain(6), target=Planted("T2", lambda model, _: targets.find(model, "T3")))
    assert report.culprit.name == "T2"
    assert [node.name for node in report.findings[0].needs] == ["T3"]
    assert "t2" in report.reproducer.expected


@pytest.mark.parametrize("luck", range(3))
def test_a_race_does_not_move_the_blame_by_chance(tmp_path, luck):
    """T2 is always wrong, and T1 is too in two marked builds of three."""
    count = counter(tmp_path / "calls")

    def has_all(model, _):
        return all(targets.find(model, name) for name in ("T1", "T2", "T3"))

    def races(model, _):
        is_marked = {"t1", "t2"} <= set(targets.outputs(model))
        return has_all(model, _) and (not is_marked or count() % 3 != luck)

    report = locate(chain(5), target=Planted("T1", races, base=Planted("T2", has_all)))
    assert (report.culprit.name, node_names(report)) == ("T3", ["T1", "T2", "T3"])
    assert "may begin in a node before it" in text(report)


def test_a_fault_that_needs_a_sibling():
    model = parse(
        """(float[4] x) => (float[4] left, float[4] right)
        { a = Neg(x) b = Abs(a) left = Sin(b) c = Cos(a) right = Neg(c) }"""
    )
    report = tb.bisect(model, target=Planted("B", lambda model, _: targets.find(model, "C")))
    assert (report.culprit.name, node_names(report)) == ("B", ["B", "C"])


def test_if_the_marked_model_will_not_build_fewer_are_marked():
    def target(model, inputs, profile):
        if "t1" in targets.outputs(model) and targets.find(model, "T2"):
            raise RuntimeError("cannot output that")
        return Planted("T6")(model, inputs, profile)

    report = tb.bisect(chain(9), target=target)
    assert (report.culprit.name, node_names(report)) == ("T6", ["T6"])
    assert "1 inner tensors could not be marked" in text(report)


def test_a_different_error_is_not_the_fault():
    def target(model, inputs, profile):
        if targets.find(model, "T5"):
            raise RuntimeError(
                f"no kernel for T5 among {len(model.graph.node)} at {hex(id(model))}"
            )
        if targets.find(model, "T1"):
            raise RuntimeError("another complaint")
        return targets.healthy(model, inputs, profile)

    report = tb.bisect(chain(8), target=target)
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", "run", "T5")
    assert node_names(report) == ["T5"]


def test_no_culprit_when_the_nodes_cannot_be_told_apart():
    def target(model, inputs, profile):
        if targets.find(model, "T1"):
            raise RuntimeError("broken" if targets.find(model, "T2") else "no such output")
        return targets.healthy(model, inputs, profile)

    report = tb.bisect(chain(5), target=target)
    assert (report.verdict, report.culprit, node_names(report)) == ("fails", None, ["T1", "T2"])
    assert "could not be tested separately" in text(report)


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (lambda *_: raising("no licence")(), "fails"),
        (lambda *args: {n: x * 0 + 7 for n, x in targets.healthy(*args).items()}, "wrong"),
    ],
)
def test_a_target_that_gets_everything_wrong_blames_no_node(target, verdict):
    report = tb.bisect(chain(), target=target)
    assert (report.verdict, report.culprit, len(report.findings)) == (verdict, None, 1)
    assert "trivial model" in text(report) and "Next: Fix your function" in text(report)


def test_a_trivial_model_that_was_refused_is_not_said_to_go_wrong():
    def target(model, inputs, profile):
        if not any(node.name.startswith("T") for node in model.graph.node):
            raise tb.BisectError("This is not my model.")
        return {n: x * 0 + 7 for n, x in targets.healthy(model, inputs, profile).items()}

    report = tb.bisect(chain(), target=target)
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert "A trivial model could not be tried" in text(report)
    assert "Even a trivial model" not in text(report)


@pytest.mark.parametrize(
    ("when", "culprit"),
    [
        (lambda model, _: model.opset_import[0].version == 17, None),
        (lambda _, profile: profile, None),
        (lambda model, _: len(model.graph.node) >= 4, None),
        (lambda model, _: targets.find(model, "T2") and "t2" not in targets.outputs(model), "T2"),
    ],
    ids=["any opset 17", "any dynamic", "any four nodes", "any reader"],
)
def test_a_failure_that_other_nodes_would_cause_too(when, culprit):
    def target(model, inputs, profile):
        if when(model, profile):
            raise RuntimeError("not supported")
        return targets.healthy(model, inputs, profile)

    report = tb.bisect(chain(6, "n, 8"), profile={"x": ((1, 8), (2, 8), (3, 8))}, target=target)
    assert (report.verdict, report.culprit and report.culprit.name) == ("fails", culprit), report


def test_a_target_that_takes_only_the_whole_model():
    report = tb.bisect(chain(), target=lambda *_: {"t3": np.zeros((2, 8), np.float32)})
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert "Some subgraphs could not be tried" in text(report)


def test_a_failing_constant_is_not_put_on_its_reader():
    model = parse("(float[2] x) => (float[2] y) { c = Constant<value_float=2.0>() y = Mul(x, c) }")
    assert tb.bisect(model, target=Planted("C", effect=raising("no"))).culprit.name == "C"


def test_every_independent_failure_is_found():
    target = Planted("T1", effect=raising("one"), base=Planted("T5", effect=raising("another")))
    report = tb.bisect(chain(8), target=target)
    assert [finding.culprit.name for finding in report.findings] == ["T1", "T5"]


def test_every_independent_fault_is_found_and_nothing_downstream():
    target = Planted("T1", base=Planted("T8", base=targets.fused("T4", "T5")))
    report = tb.bisect(chain(11), target=target)
    assert [finding.culprit.name for finding in report.findings] == ["T1", "T5", "T8"], report
    assert report.culprit.name == "T1" and "Finding: 3 of 3." in text(report.findings[2])


@pytest.mark.parametrize("period", [2, 3])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_flaky_fault_is_traced_and_called_flaky(tmp_path, period, crashes):
    count = counter(tmp_path / "calls")
    effect = raising("sometimes") if crashes else None
    target = Planted("T3", lambda *_: count() % period == 1, effect)
    report = tb.bisect(chain(9), target=target)
    assert (report.culprit.name, node_names(report)) == ("T3", ["T3"]), report
    repeats = json.loads(report.to_json())["findings"][0]["repeats"]
    assert 0 < repeats["failed"] < repeats["total"]
    assert "flaky" in text(report)


def test_a_failure_that_never_comes_back_blames_no_node(tmp_path):
    count = counter(tmp_path / "calls")
    report = tb.bisect(chain(), target=Planted("T1", lambda *_: count() == 1, raising("once")))
    assert (report.verdict, report.culprit) == ("fails", None)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("inputs", [None, normal(2, 8)])
def test_a_wrong_model_whose_first_build_fails_to_run_keeps_its_culprit(
    tmp_path, is_compiled, inputs
):
    count = counter(tmp_path / "calls")
    target = Planted("T0", lambda *_: count() == 1, raising("illegal access"), base=Planted("T2"))
    if is_compiled:
        target = targets.Compiled(target, "run")
    profile = {"n": (1, 2, 3)}
    report = tb.bisect(chain(4, "n, 8"), inputs, profile=profile, target=target, workers=1)
    assert (report.verdict, report.culprit.name, node_names(report)) == ("wrong", "T2", ["T2"])
    assert not report.is_complete and "illegal access" in text(report)


def test_wrong_values_with_no_culprit_do_not_hide_a_failure(tmp_path):
    count = counter(tmp_path / "calls")

    def target(*args):
        if count() == 1:
            raise RuntimeError("illegal access")
        return {name: x + 1 for name, x in targets.healthy(*args).items()}

    report = tb.bisect(chain(4), target=target, workaround=False, workers=1)
    assert (report.verdict, report.culprit) == ("fails", None), report
    assert "illegal access" in text(report) and "gave wrong values" in text(report)


def test_a_failure_with_a_culprit_is_not_given_up_for_wrong_values(tmp_path):
    count = counter(tmp_path / "calls")
    target = Planted("T3", lambda *_: count() != 2, raising("no"), base=Planted("T1"))
    report = tb.bisect(chain(6), target=target, workaround=False, workers=1)
    assert (report.verdict, report.culprit.name) == ("fails", "T3"), report


@pytest.mark.parametrize("calls", [6, 8])
def test_a_set_up_that_fails_for_a_while_gets_no_node_blamed(tmp_path, calls):
    count = counter(tmp_path / "calls")

    def target(*args):
        if count() <= calls:
            raise RuntimeError("the device is busy")
        return targets.healthy(*args)

    report = tb.bisect(chain(6), target=target, workaround=False, workers=1)
    assert (report.verdict, report.culprit) == ("fails", None), report


def test_wrong_values_that_never_come_back_get_no_workaround(tmp_path):
    count, profile = counter(tmp_path / "calls"), {"n": (1, 2, 3)}
    target = Planted("T1", lambda *_: count() == 1)
    report = tb.bisect(chain(3, "n, 8"), normal(2, 8), profile=profile, target=target, workers=1)
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert (report.workaround, report.fallback) == (None, None)
    assert "Search again" in text(report) and "needs a dynamic shape" not in text(report)


def test_builds_are_counted(tmp_path):
    count = counter(tmp_path / "calls")
    report = tb.bisect(chain(), target=lambda *args: count() and Planted("T2")(*args))
    assert report.builds == count() - 1


def test_a_wrong_reference_is_the_suspect():
    report = tb.bisect(chain(), target=targets.healthy, reference=Planted("T2"))
    assert (report.verdict, report.culprit) == ("inconclusive", None)
    assert "the reference may be wrong" in text(report)


def test_unnamed_and_unsorted_nodes():
    model = parse("(float[4] x) => (float[4] c) { c = Neg(b) b = Sin(a) a = Abs(x) }")
    for node in model.graph.node:
        node.name = ""
    report = tb.bisect(model, target=Planted("Sin_1"))
    assert (report.culprit.name, report.culprit.op_type) == ("Sin_1", "Sin")


def test_a_fault_in_shape_arithmetic_is_not_put_on_the_reshape():
    model = parse(
        """(float[n, 4] x) => (float[a, b] y)
        { size = Shape(x) turned = Gather(size, order) r = Reshape(x, turned) y = Neg(r) }""",
        order=np.array([1, 0]),
    )

    def target(model, inputs, profile):
        if node := targets.find(model, "TURNED"):
            node.op_type = "Identity"
            del node.input[1]
        return targets.healthy(model, inputs, profile)

    report = tb.bisect(
        model, {"x": normal(3, 4)}, profile={"x": ((1, 4), (2, 4), (5, 4))}, target=target
    )
    assert (report.verdict, report.culprit.name) == ("wrong", "TURNED"), report


def test_the_failing_sample_is_the_one_bisected():
    def target(model, inputs, profile):
        long = any(len(x) > 4 for x in inputs.values())
        return (Planted("T1") if long else targets.healthy)(model, inputs, profile)

    samples = [{"x": normal(rows, 8)} for rows in (2, 6, 3)]
    profiles = [{"x": ((1, 8), (2, 8), (4, 8))}, {"x": ((5, 8), (6, 8), (7, 8))}]
    report = locate(chain(4, "n, 8"), samples, profile=profiles, target=target)
    assert report.culprit.name == "T1"
    assert report.reproducer.profile == {"t0": ((5, 8), (6, 8), (7, 8))}
    assert json.loads(report.to_json())["sample"] == 1


def test_a_model_that_the_reference_cannot_run():
    model = parse("(float[4] x) => (float[3] y) { a = Neg(x) y = Reshape(a, size) }", size=[3])
    report = tb.bisect(model, target=targets.healthy)
    assert (report.verdict, report.culprit) == ("inconclusive", None)
    assert "stops at 'Y'" in text(report)


def test_an_op_that_the_reference_lacks():
    model = parse("(float[4] x) => (float[4] y) { a = Neg(x) b = local.Plugin(a) y = Abs(b) }")

    def with_plugin(model, inputs, profile):
        if node := targets.find(model, "B"):
            node.op_type, node.domain = "Sin", ""
        return targets.healthy(model, inputs, profile)

    assert tb.bisect(model, target=with_plugin).verdict == "unchecked"
    report = tb.bisect(model, target=targets.healthy)
    assert (report.verdict, report.culprit.name, node_names(report)) == ("fails", "B", ["B"])
