"""A fault that repeats is one cause, and each node that it lists has evidence of its own."""

import functools
import os
import random

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.attention import attention_model
from tests import targets
from tests.models import locate, normal, parse, text
from tests.targets import Planted
from trt_bisect.graph import Graph
from trt_bisect.graph.match import counterparts

SEEDS = range(int(os.environ.get("TRT_BISECT_SEEDS", "3")))
X = normal(4, 8)


def blocks(count, dims="4, 8", element="float", body="a{n} = Sin({x}) b{n} = Tanh(a{n})"):
    lines = " ".join(
        (body + " c{n} = Neg(b{n}) x{m} = Add({x}, c{n})").format(n=n, m=n + 1, x=f"x{n}")
        for n in range(count)
    )
    return parse(f"({element}[{dims}] x0) => ({element}[{dims}] x{count}) {{ {lines} }}")


def together(faults):
    def on_top(base, fault):
        fault.base = base
        return fault

    return functools.reduce(on_top, faults, targets.healthy)


def fused_in(numbers):
    return [targets.fused(f"A{n}", f"B{n}") for n in numbers]


def listed(report):
    return [list(cause.nodes) for cause in report.causes]


def test_twelve_blocks_take_one_reproducer_and_one_workaround():
    model, inputs = attention_model(12, 8, 16, 2, np.float32)
    target = together(targets.fused(f"b{n}/gate", f"b{n}/gated") for n in range(12))
    report = tb.bisect(model, inputs, target=target)
    assert listed(report) == [[f"b{n}/gated" for n in range(12)]]
    assert (len(report.findings), report.is_complete) == (1, True)
    assert report.builds <= 70
    patched = onnx.ModelProto.FromString(report.workaround.model.SerializeToString())
    assert len(patched.graph.output) == 1 + 12
    [(name, right)] = targets.healthy(model, inputs, None).items()
    np.testing.assert_allclose(target(patched, inputs, None)[name], right, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_hidden", [False, True], ids=["shown", "hidden"])
def test_blocks_that_only_look_alike_are_not_listed(seed, is_hidden):
    rng = random.Random(seed)
    bad = sorted(rng.sample(range(10), rng.randint(3, 7)))
    target = together(fused_in(bad) if is_hidden else (Planted(f"B{n}") for n in bad))
    dims, profile = ("n, 8", {"x0": [(1, 8), (4, 8), (6, 8)]}) if seed % 2 else ("4, 8", None)
    backend = rng.choice([tb.Custom, targets.Compiled])
    report = locate(blocks(10, dims), X, profile=profile, target=backend(target))
    assert listed(report) == [[f"B{n}" for n in bad]]
    assert len(report.findings) == 1


def test_two_places_get_a_reproducer_each():
    report = locate(blocks(6), X, target=together(fused_in([1, 4])))
    assert [each.culprit.name for each in report.findings] == ["B1", "B4"]
    assert listed(report) == [["B1", "B4"]]


def test_a_node_that_passes_on_another_error_is_not_listed():
    hidden = Planted("A4", lambda model, _: len(model.graph.output) < 12)
    report = locate(blocks(6), X, target=together([*fused_in([0, 1, 2, 3]), hidden]))
    assert listed(report) == [["B0", "B1", "B2", "B3"], ["A4"]]


def test_a_place_that_is_wrong_only_when_cut_out_is_not_listed():
    def is_cut_off(model, _):
        return targets.is_fused(model, "A4", "B4") and not targets.find(model, "C4")

    target = together([*fused_in([0, 1, 2, 3]), Planted("B4", is_cut_off)])
    assert listed(locate(blocks(6), X, target=target)) == [["B0", "B1", "B2", "B3"]]


def test_a_flaky_node_before_a_healthy_one_does_not_get_that_listed(tmp_path):
    def is_wrong(model, _):
        """Right in the first build that lacks the next node, as luck may have it."""
        is_lucky = not targets.find(model, "B4") and not (tmp_path / "lucky").exists()
        if is_lucky and len(model.graph.node) == 3 + 1:
            (tmp_path / "lucky").touch()
            return False
        return len(model.graph.output) < 12

    target = targets.Compiled(together([*fused_in([0, 1, 2, 3]), Planted("A4", is_wrong)]))
    assert listed(locate(blocks(6), X, target=target)) == [["B0", "B1", "B2", "B3"], ["A4"]]
    assert (tmp_path / "lucky").exists()


def test_a_node_with_its_own_shape_arithmetic():
    body = "s{n} = Shape({x}) t{n} = Abs(s{n}) a{n} = Reshape({x}, t{n}) b{n} = Sin(a{n})"
    bad, profile = [0, 1, 3, 4], {"x0": [(1, 8), (4, 8), (6, 8)]}
    target = together(Planted(f"A{n}", lambda m, _, n=n: targets.find(m, f"T{n}")) for n in bad)
    report = locate(blocks(6, "n, 8", body=body), X, profile=profile, target=target)
    assert (listed(report), len(report.findings)) == ([[f"A{n}" for n in bad]], 1)
    assert [each.node for each in report.layers if each.is_culprit] == [f"A{n}" for n in bad]


def test_the_model_is_searched_behind_a_nan():
    nans = [targets.fused(f"A{n}", f"B{n}", shift=np.nan) for n in range(3)]
    others = [targets.fused(f"B{n}", f"C{n}") for n in range(3, 6)]
    report = locate(blocks(6), X, target=together([*nans, *others]))
    assert listed(report) == [["B0", "B1", "B2"], ["C3", "C4", "C5"]]
    assert len(report.findings) == 2
    assert text(report).count("seen only in subgraphs") == 1


def test_places_that_read_each_other_are_built_apart():
    lines = " ".join(f"t{n + 1} = Asinh(t{n})" for n in range(9))
    model = parse(f"(float[4, 8] t0) => (float[4, 8] t9) {{ {lines} }}")
    bad = [2, 3, 4, 6]
    target = together(targets.fused(f"T{n - 1}", f"T{n}") for n in bad)
    found = {name for names in listed(locate(model, X, target=target)) for name in names}
    assert found and found <= {f"T{n}" for n in bad}


def test_an_overflow_in_each_block_is_one_cause_and_all_are_kept_in_fp32():
    body = "s{n} = Add({x}, {x}) a{n} = Mul(s{n}, s{n}) b{n} = Sqrt(a{n})"
    model = blocks(4, element="float16", body=body)
    report = tb.bisect(model, np.full((4, 8), 200, np.float16), target=targets.strict_fp16)
    assert (report.verdict, listed(report)) == ("overflow", [["A0", "A1", "A2", "A3"]])
    assert len(report.findings) == 1
    assert report.workaround is not None


def test_counterparts_tell_siblings_apart_by_their_order():
    graph = Graph(attention_model(3, 4, 8, 2)[0])
    first = {i for i, node in enumerate(graph.nodes) if node.name.startswith("b0/")}
    found = counterparts(graph, graph.position("b0/key"), graph.position("b2/key"), first)
    names = {graph.nodes[ours].name: graph.nodes[theirs].name for ours, theirs in found.items()}
    assert names == {graph.nodes[i].name: graph.nodes[i].name.replace("b0", "b2") for i in first}


def test_only_the_place_that_explains_the_outputs_is_listed():
    """The others are wrong only when cut or marked. Rounding in `z` outweighs the fault."""
    body = "a{n} = Sin(x{n}) b{n} = Tanh(a{n}) c{n} = Mul(b{n}, k) x{m} = Sub(x{n}, c{n})"
    lines = " ".join(body.format(n=n, m=n + 1) for n in range(6))
    model = parse(
        f"""(float[4, 8] x0) => (float[4, 8] x6, float[4, 8] z) {{
        {lines} p = Add(x0, big) z = Sub(p, big) }}""",
        k=np.float32(0.3),
        big=np.float32(1e5),
    )
    size = len(model.graph.node), 2

    def target(given, inputs, profile):
        is_untouched = (len(given.graph.node), len(given.graph.output)) == size
        for name in (f"B{n}" for n in ([4] if is_untouched else range(6))):
            if targets.find(given, name):
                targets.corrupt(given, name, shift=1e-3)
        results = targets.healthy(given, inputs, profile)
        return results | {"z": inputs["x0"]} if is_untouched else results

    assert listed(locate(model, X, target=target)) == [["B4"]]


def test_the_cause_of_a_fused_fault_names_all_its_ops():
    report = locate(blocks(3), X, target=together(fused_in(range(3))))
    assert report.causes[0].summary == "Tanh together with Sin, at 3 nodes: wrong values."
