"""Any set of nodes, cut out and fed real values, is a valid model that computes the same."""

import random

import numpy as np
import onnx
import pytest

from benchmarks.random_graphs import random_graph
from tests import targets
from tests.models import normal, parse
from trt_bisect import OnnxRuntime
from trt_bisect.graph import walk
from trt_bisect.judge.reference import Reference
from trt_bisect.loading.case import load_case
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph
from trt_bisect.trials.runner import Runner


@pytest.fixture(scope="module")
def cutter_of():
    with Runner(OnnxRuntime()) as runner:

        def make(model, inputs=None, profile=None):
            case = load_case(model, inputs, profile)
            return Cutter(case.graph, case.samples[0], case.profiles, Reference(runner))

        yield make


def cut(cutter, *names):
    nodes = [index for index, node in enumerate(cutter.graph.nodes) if node.name in names]
    return cutter.test_case(Subgraph(cutter.close(nodes)))


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("seed", range(40))
def test_random_cuts(cutter_of, seed):
    model, inputs, profile = random_graph(seed, steps=16, dynamic=seed % 2, structures=True)
    cutter, rng = cutter_of(model, inputs, profile), random.Random(seed)
    names = [node.name for node in model.graph.node]
    for _ in range(8):
        test_case = cut(cutter, *rng.sample(names, rng.randint(1, len(names))))
        onnx.checker.check_model(test_case.model, full_check=True)
        active = test_case.profiles[0] if test_case.profiles else None
        for name, actual in targets.healthy(test_case.model, test_case.inputs, active).items():
            np.testing.assert_allclose(actual, cutter.values[name], rtol=1e-5, atol=1e-6)
        ops = [node.op_type for node in test_case.model.graph.node]
        assert ops.count("QuantizeLinear") == ops.count("DequantizeLinear")
        assert bool(test_case.model.functions) == ("Gate" in ops)
        for corner in range(3 if active else 0):
            resized = {
                n: np.resize(x, active[n][corner] if n in active else x.shape)
                for n, x in test_case.inputs.items()
            }
            targets.healthy(test_case.model, resized, active)


def test_every_cut_input_gets_its_own_range_and_equal_dimensions_stay_equal(cutter_of):
    model = parse(
        """(float[1, h, w] x) => (float[1, a, b] y) {
            turned = Transpose<perm=[0, 2, 1]>(x)
            doubled = Concat<axis=2>(x, x)
            y = MatMul(turned, doubled) }"""
    )
    cutter = cutter_of(model, {"x": normal(1, 4, 4)}, {"x": ((1, 2, 2), (1, 4, 4), (1, 8, 8))})
    test_case = cut(cutter, "Y")
    turned, doubled = map(dims, test_case.model.graph.input)
    assert turned == [1, "w", "h"]
    assert doubled[:2] == [1, "h"]
    assert doubled[2] not in ("h", "w")
    assert test_case.profiles[0]["doubled"] == ((1, 2, 4), (1, 4, 8), (1, 8, 16))


@pytest.mark.parametrize("dynamic", [False, True])
def test_shape_tensors_stay_usable(cutter_of, dynamic):
    model = parse(
        f"""(float[{"n" if dynamic else 3}, 4] x) => (float[a, 4] y)
        {{ size = Shape(x) flat = Flatten<axis=0>(x) y = Reshape(flat, size) }}"""
    )
    profile = {"x": ((1, 4), (2, 4), (6, 4))} if dynamic else None
    test_case = cut(cutter_of(model, {"x": normal(3, 4)}, profile), "Y")
    assert [node.name for node in test_case.model.graph.node] == (
        ["SIZE", "Y"] if dynamic else ["Y"]
    )
    assert "size" not in test_case.inputs


def test_a_shape_tensor_input_keeps_its_range(cutter_of):
    model = parse(
        "(float[1] x, int64[1] n) => (float[a] y) { m = Add(n, n) e = Expand(x, m) y = Neg(e) }"
    )
    cutter = cutter_of(model, None, {"n": ((1,), (2,), (5,))})
    assert cut(cutter, "E").profiles == [{"n": ((1,), (2,), (5,))}]
    assert cut(cutter, "Y").profiles == [{"e": ((2,), (4,), (10,))}]


def test_a_cut_never_falls_on_a_sequence(cutter_of):
    model = parse(
        """(float[2, 4] x) => (float[a, 4] y)
        { r = Relu(x) parts = SplitToSequence(r) first = SequenceAt(parts, at) y = Neg(first) }""",
        at=np.int64(0),
    )
    for name in ("PARTS", "FIRST"):
        test_case = cut(cutter_of(model), name)
        assert [node.name for node in test_case.model.graph.node] == ["PARTS", "FIRST"]


def test_nothing_inside_is_marked(cutter_of):
    model = parse("(float[4] x) => (float[4] b, float[4] c) { a = Neg(x) b = Abs(a) c = Relu(a) }")
    test_case = cut(cutter_of(model), "A", "B")
    assert [value.name for value in test_case.model.graph.output] == ["b"]


def test_a_long_reversed_chain_sorts():
    nodes = [onnx.helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(5000)]
    assert walk.topological_order(nodes[::-1]) == list(range(4999, -1, -1))
