"""Bad input gets a quick, named error; good input is never changed."""

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse
from trt_bisect.loading.case import load_case

DYNAMIC = chain(2, "n, 8")
X = {"x": normal(2, 8)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "missing.onnx"}, "Cannot read the model"),
        ({"model": b""}, "is empty"),
        ({"model": DYNAMIC.SerializeToString()[:-9]}, "cut off"),
        ({"model": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"model": b"ftrt" + bytes(60)}, "TensorRT engine"),
        ({"model": b"PK\x03\x04" + bytes(60)}, "checkpoint. Export"),
        ({"model": b"\x80\x02" + bytes(60)}, "a pickle"),
        ({"model": b"<!DOCTYPE html>"}, "Download the raw file"),
        ({"model": 3}, "Give a path"),
        ({"model": parse("(float[1] x) => (float[1] y) { y = Neg(z) }")}, "Nothing writes"),
        ({"model": parse("(float[1] x) => (float[1] y) { y = Neg(z) z = Neg(y) }")}, "cycle"),
        ({"inputs": {"xx": X["x"]}}, "Did you mean 'x'"),
        ({"inputs": {}}, "No value was given"),
        ({"inputs": []}, "empty"),
        ({"inputs": normal(2, 7)}, "shape 2x7, but the model takes"),
        ({"inputs": np.full((2, 8), 1e300)}, "cannot hold"),
        ({"inputs": X, "profile": {"x": ((3, 8), (4, 8), (5, 8))}}, "outside the profile"),
        ({"profile": {"x": ((3, 8), (2, 8), (1, 8))}}, "out of order"),
        ({"profile": {"x": ((1, 4), (2, 8), (3, 8))}}, "does not fit"),
        ({"profile": {"x": (1, 8)}}, "not three shapes"),
        ({"timeout": 0}, "positive number"),
        ({"atol": -1}, "0 or more"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(tb.BisectError, match=message):
        tb.bisect(**{"model": DYNAMIC, "target": targets.healthy} | arguments)


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.array([{}], object))
    with pytest.raises(tb.BisectError, match="plain arrays"):
        load_case(DYNAMIC, tmp_path / "inputs.npz")


def test_external_weights(tmp_path):
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert load_case(tmp_path / "m.onnx").graph.weights["w"].raw_data == normal(4).tobytes()
    with pytest.raises(tb.BisectError, match="Give the model as a path"):
        load_case((tmp_path / "m.onnx").read_bytes())
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "w")
    for location in ("missing", "../w", str(tmp_path / "w"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(tb.BisectError, match="external weight 'w'"):
            load_case(tmp_path / "inner/m.onnx")


def test_the_users_model_and_arrays_are_left_alone():
    model, x = chain(), normal(8, 2).T
    model.graph.node[0].name = ""
    before = model.SerializeToString(), x.copy()
    report = tb.bisect(model, x, target=targets.Planted("Neg_0"), cache=None)
    report.reproducer.inputs["x"][:] = 0
    assert model.SerializeToString() == before[0]
    np.testing.assert_array_equal(x, before[1])


def test_a_conversion_that_changes_values_is_reported():
    assert "rounded from float64" in load_case(chain(), np.full((2, 8), 0.1)).notes[0]
    assert load_case(chain(), np.full((2, 8), 0.5)).notes == []


def test_a_named_dimension_shares_its_range():
    model = parse("(float[n, 8] x, float[n] z) => (float[n, 8] y) { y = Neg(x) }")
    case = load_case(model, profile={"x": ((1, 8), (4, 8), (6, 8))})
    assert case.profiles[0]["z"] == ((1,), (4,), (6,))
    assert case.samples[0]["z"].shape == (4,)


def test_generated_inputs_are_valid_for_their_use():
    model = parse(
        """(int64[2, 50] ids, int64[2, 50] mask, int64[6, 2] places,
        float[6] positive, bool[9, 2] keep)
        => (float[a, b] words, float[2, 50] weights, float[3, 2] grid, bool[9, 2] dropped) {
            narrow = Cast<to=6>(ids) flat = Flatten<axis=0>(narrow) words = Gather(table, flat)
            weights = Cast<to=1>(mask)
            logs = Log(positive) grid = ScatterND(blank, places, logs)
            dropped = Not(keep) }""",
        table=normal(7),
        blank=normal(3, 2),
    )
    (sample,) = load_case(model).samples
    assert set(sample["ids"].ravel()) == set(range(7))
    assert set(sample["mask"].ravel()) == {1}
    assert len({tuple(place) for place in sample["places"]}) == 6
    assert (sample["positive"] > 0).all()
    assert sample["keep"].any(axis=1).all()
    np.testing.assert_array_equal(load_case(model).samples[0]["ids"], sample["ids"])
    assert tb.bisect(model, target=targets.healthy).verdict == "match"


def test_tuples_that_are_transposed_before_they_scatter_are_valid():
    graph = """(int64[2, 100] found) => (float[3, 2] y) {
        places = Transpose(found) y = ScatterND(blank, places, news) }"""
    model = parse(graph, blank=normal(3, 2), news=normal(100))
    (sample,) = load_case(model).samples
    assert targets.healthy(model, sample, None)["y"].shape == (3, 2)


def nested(depth):
    model = parse("(float[1] x, bool c) => (float[1] y) { y = Neg(x) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[:] = "If", ["c"]
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Neg", input=["x"], output=[f"{name}{level}"])
            graph.output.append(onnx.helper.make_tensor_value_info(f"{name}{level}", 1, [1]))
    return model


def test_nesting_up_to_the_limit_is_taken():
    assert len(load_case(nested(24).SerializeToString()).graph.nodes) == 1


def huge_weight():
    model = parse("(float[1] x) => (float[1] y) { y = Add(x, w) }", w=normal(1))
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nested(25), "more than 24 deep"),
        (lambda: nested(200).SerializeToString(), "more than 24 deep"),
        (
            lambda: parse(
                "(float[1] x) => (float[1] y) { y = local.F(x) }",
                functions='<domain: "local", opset_import: ["local": 1]> F (a) => (b) '
                "{ b = local.F(a) }",
            ),
            "call themselves",
        ),
        (lambda: chain(1, "1000000, 1000000"), "'x' has the shape .* the limit is"),
        (huge_weight, "'w' has the shape .* the limit is"),
        (
            lambda: parse(
                "(float[1] x) => (float[a, b] y) { y = Expand(x, s) }", s=np.array([2**20] * 2)
            ),
            "'y' has the shape .* the limit is",
        ),
    ],
)
def test_past_a_limit(model, message):
    with pytest.raises(tb.BisectError, match=message):
        load_case(model())
