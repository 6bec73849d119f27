import numpy as np
import onnx
import pytest

from tests.models import normal, parse
from tests.rewrites.harness import known_of, run
from trt_bisect.graph import edit
from trt_bisect.rewrites import Rewrite, rewritten
from trt_bisect.rewrites.ops import axes, barriers, layout, normalisations, types

FEEDS = {"x": normal(3, 4, 2), "unused": np.int64([1]), "bias": normal(2)}
CHOSEN = {"S": axes.axis_to_end, "A": layout.split_as_slices, "Y": barriers.gather_after}


@pytest.fixture
def model():
    return parse("""(float[n, 4, 2] x, int64[1] unused, float[2] bias)
        => (float[n, 2, 2] y, float[n, 4, 2] s, float[n, 2, 2] b) {
        s = Softmax <axis = 1> (x)
        a, b = Split <axis = 1> (s)
        y = Add(a, bias)
    }""")


def assert_same(patched, model, feeds=FEEDS):
    onnx.checker.check_model(patched, full_check=True)  # No tensor is written twice.
    assert (patched.graph.input, patched.graph.output) == (model.graph.input, model.graph.output)
    for got, want in zip(run(patched, feeds), run(model, feeds), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, strict=True)


def assert_unique_names(model):
    names = [node.name for node in model.graph.node]
    assert len(set(names)) == len(names)


def test_the_users_model_is_unchanged(model):
    before = edit.copy(model)
    assert rewritten(model, CHOSEN, known_of(model)) != before
    assert model == before


def test_inputs_and_outputs_keep_their_names_types_and_order(model):
    patched = rewritten(model, CHOSEN, known_of(model))
    assert_same(patched, model)
    assert CHOSEN.keys() <= {node.name for node in patched.graph.node}


def test_a_missing_node_or_a_rewrite_that_does_not_apply_changes_nothing(model):
    assert rewritten(model, dict.fromkeys(("Y", "Z"), axes.axis_to_end), known_of(model)) == model


def test_a_form_with_a_bug_is_logged_and_does_not_apply(model, caplog):
    broken = Rewrite("broken", (), "break {}", lambda site: site.inputs[9])
    assert rewritten(model, {"S": broken}, known_of(model)) == model
    assert [each.exc_info[0] for each in caplog.records] == [IndexError]
    caplog.clear()


def test_a_node_can_be_rewritten_again(model):
    patched = model
    for form in (axes.axis_to_end, axes.axis_to_front) * 2 + (normalisations.softmax_spelled_out,):
        before, patched = patched, rewritten(patched, {"S": form}, known_of(patched))
        assert patched != before
        assert_unique_names(patched)
    assert_same(patched, model)


@pytest.mark.parametrize("holder", ["node", "tensor"])
def test_new_names_avoid_the_users(model, holder):
    new = rewritten(model, CHOSEN, known_of(model)).graph.node[0]
    if holder == "node":
        model.graph.node[1].name = new.name
    else:
        model.graph.node[1].output[0] = model.graph.node[2].input[0] = new.output[0]
    patched = rewritten(model, CHOSEN, known_of(model))
    assert_unique_names(patched)
    assert_same(patched, model)


@pytest.mark.parametrize(
    ("target", "is_skipped"),
    [("float", True), ("int32", True), ("bool", True), ("int8", False), ("string", False)],
)
def test_a_lossless_cast_is_skipped_unless_the_next_one_would_differ(target, is_skipped):
    to = onnx.TensorProto.DataType.Value(target.upper())
    model = parse(f"""(uint8[1, 3] x) => ({target}[3, 1] y) {{
        a = Transpose(x)
        y = Cast <to = {to}> (a)
    }}""")
    patched = rewritten(model, {"A": types.in_floats}, known_of(model))
    assert (patched.graph.node[-1].input != ["a"]) == is_skipped
    feeds = {"x": np.uint8([[0, 100, 200]])}
    np.testing.assert_array_equal(run(patched, feeds), run(model, feeds))


def test_the_users_own_cast_is_not_skipped():
    model = parse("(float[2] x) => (float[2] y) { a = Cast <to = 2> (x) y = Cast <to = 1> (a) }")
    assert rewritten(model, {}, known_of(model)) == model
