"""Which shapes are wrong."""

import itertools
import json
import random

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, TESTS, chain, locate, parse, text
from tests.targets import Planted
from trt_bisect.graph.index import Graph
from trt_bisect.loading.shape_grid import grid

PROFILE = {"x": ((32, 32), (64, 64), (64, 64))}


def is_right(shape):
    return shape == (32, 32) or shape[1] == 64


def wrong_at_most_widths(model, inputs, profile):
    right = all(is_right(x.shape) for x in inputs.values()) or not targets.is_dynamic(profile)
    return (targets.healthy if right else Planted("T1"))(model, inputs, profile)


def test_the_pattern_shows():
    result = tb.sweep(chain(3, "h, w"), profile=PROFILE, target=wrong_at_most_widths)
    verdicts = {point.shapes["x"]: point.verdict for point in result.points}
    assert {(32, 32), (64, 32), (40, 48), (40, 64), (64, 64)} <= verdicts.keys()
    assert verdicts == {shape: "match" if is_right(shape) else "wrong" for shape in verdicts}
    assert result.verdict == json.loads(result.to_json())["verdict"] == "wrong"
    assert "40x48 wrong" in text(result)
    assert "<td" in result._repr_html_()


def test_one_engine_serves_and_both_sides_are_timed():
    result = tb.sweep(chain(3, "h, w"), profile=PROFILE, target=tb.OnnxRuntime(optimize=True))
    assert (result.verdict, result.builds) == ("match", 1)
    assert all(point.target_ms > 0 and point.reference_ms > 0 for point in result.points)
    assert "graph optimisations on" in text(result)
    assert "graph optimisations off" in text(result)


def test_json_keeps_every_key_of_version_1():
    old = json.loads((TESTS / "saved/sweep-v1.json").read_text())
    new = json.loads(tb.sweep(chain(1), target=targets.healthy).to_json())
    assert old.keys() <= new.keys()
    assert old["points"][0].keys() <= new["points"][0].keys()


def test_a_profile_alone_is_enough_to_find_the_fault():
    report = locate(chain(3, "h, w"), profile=PROFILE, target=wrong_at_most_widths)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert not is_right(report.reproducer.inputs["t0"].shape)


def test_crashes_and_shapes_that_the_model_cannot_take():
    model = parse("(float[n] x) => (float[m, 2] y) { y = Reshape(x, size) }", size=[-1, 2])

    def target(model, inputs, profile):
        assert inputs["x"].size % 2 == 0
        if inputs["x"].size == 4:
            targets.segfault()
        return targets.healthy(model, inputs, profile)

    result = tb.sweep(model, {"x": ((2,), (2,), (6,))}, target=target)
    assert {point.shapes["x"][0]: point.verdict for point in result.points} == {
        2: "match", 3: "inconclusive", 4: "fails", 5: "inconclusive", 6: "match"
    }  # fmt: skip
    assert tb.bisect(model, profile={"x": ((6,), (6,), (10,))}, target=target).verdict == "match"


def test_no_match_if_most_shapes_could_not_be_checked():
    folder = CASES / "mask_longer_than_tokens"
    profile = json.loads((folder / "case.json").read_text())["profile"]
    assert tb.sweep(folder / "model.onnx", profile, target=targets.healthy).verdict == "match"
    model = onnx.load(folder / "model.onnx")
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "unrelated"
    result = tb.sweep(model, profile, target=targets.healthy)
    checked = [point.shapes for point in result.points if point.verdict == "match"]
    assert (result.verdict, len(checked), len(result.points)) == ("inconclusive", 3, 49)
    again = tb.sweep(model, profile, shapes=checked, target=targets.healthy)
    assert again.verdict == "match"


def test_chosen_shapes():
    model, shapes = chain(3, "h, w"), [{"x": (33, 64)}, {"x": (33, 63)}]
    result = tb.sweep(model, PROFILE, shapes=shapes, target=wrong_at_most_widths)
    assert [(p.shapes, p.verdict) for p in result.points] == [
        (shapes[0], "match"),
        (shapes[1], "wrong"),
    ]
    for profile, given, words in (
        (PROFILE, [{"x": (1, 1)}], "outside the profile"),
        (PROFILE, [{"y": (33, 33)}], "no input named 'y'"),
        (PROFILE, (33, 33), "not a list of dicts"),
        (None, None, "Give a profile"),
    ):
        with pytest.raises(tb.BisectError, match=words):
            tb.sweep(model, profile, shapes=given, target=targets.healthy)


@pytest.mark.parametrize("seed", range(20))
def test_the_grid_is_bounded_tied_and_within_the_profile(seed):
    rng = random.Random(seed)
    rank, most = rng.randint(1, 7), rng.choice([16, 49])
    dims = ", ".join(rng.choice([f"d{axis}", "?"]) for axis in range(rank))
    model = parse(f"(float[{dims}] a, float[{dims}] b) => (float[{dims}] y) {{ y = Add(a, b) }}")
    bounds = tuple(zip(*(sorted(rng.choices(range(1, 99), k=3)) for _ in range(rank)), strict=True))
    points = grid(Graph(model), {"a": bounds, "b": bounds}, most)
    shapes = [point["a"][0] for point in points]
    assert all(point["a"] == point["b"] for point in points)
    assert len(set(shapes)) == len(shapes) <= most
    assert shapes[0] == bounds[1]
    assert {bounds[0], bounds[2]} <= set(shapes)
    assert ((bounds[0] <= np.array(shapes)) & (np.array(shapes) <= bounds[2])).all()
    corners = set(itertools.product(*zip(bounds[0], bounds[2], strict=True)))
    assert set(shapes) - corners - {bounds[1]}
    assert rank > 3 or corners <= set(shapes)
