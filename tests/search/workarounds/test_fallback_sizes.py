"""The sizes that the parts of a fallback are built for."""

from dataclasses import dataclass

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse
from tests.search.workarounds.test_fallback import (
    NO_NON_ZERO,
    TWO_STAGES,
    assert_equal,
    names,
    run_script,
    two_stages,
)
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import AtEach, Planted, is_op
from trt_bisect.graph import Graph


def test_a_selection_is_bounded_from_nothing_to_everything():
    model, report = two_stages()
    ((low, usual, high),) = report.fallback.parts[2].profile.values()
    assert low[-1] == 0 < usual[-1] < high[-1] == 32
    for x in (np.zeros((32, 16), "f4"), 9 * normal(32, 16)):
        assert_equal(report.fallback.run(x), targets.healthy(model, {"x": x}, None))


@dataclass
class WrongAtCount:
    """Spoils the results of a model that is fed so many selected rows."""

    count: int

    def __call__(self, model, inputs, profile):
        results = NO_NON_ZERO(model, inputs, profile)
        if not any(x.shape == (1, self.count) for x in inputs.values()):
            return results
        if not self.count:
            raise RuntimeError("an empty tensor")
        return {n: x + 1 if x.dtype.kind == "f" else x for n, x in results.items()}


@pytest.mark.parametrize("count", [0, 32])
def test_an_end_at_which_a_part_goes_wrong_is_left_to_onnx_runtime(count):
    model, report = two_stages(WrongAtCount(count))
    ((low, _, high),) = report.fallback.parts[2].profile.values()
    assert (low[-1], high[-1]) == (1, 32) if not count else high[-1] < 32
    x = 9 * normal(32, 16) * bool(count)
    assert_equal(report.fallback.run(x), targets.healthy(model, {"x": x}, None))


def test_a_part_that_refuses_an_end_keeps_its_other_sizes_open():
    graph = TWO_STAGES.replace("[32, 16] x", "[32, ?] x").replace("Gather(f, k)", "Gather(x, k)")
    model = parse(graph, w=normal(16, 16), low=np.float32(7), first=[0])
    target = targets.Compiled(WrongAtCount(0))
    part = tb.bisect(model, normal(32, 16, seed=1), target=target, **QUICK).fallback.parts[2]
    assert part.profile["i"][0] == (1, 1)
    assert not Graph(part.model).inputs["x"].type.tensor_type.shape.dim[1].HasField("dim_value")


def test_a_length_that_the_data_sets_is_handed_over_with_room_to_grow():
    graph = """(float[8] x) => (float[?, 64] y) {
        e = Exp(x) n = ReduceSum <keepdims = 0> (e) r = Range(zero, n, one) u = Unsqueeze(r, last)
        z = RandomNormalLike(u) a = Asinh(z) y = MatMul(a, w) }"""
    model = parse(graph, zero=np.float32(0), one=np.float32(1), last=[1], w=normal(1, 64))
    target = targets.Compiled(AtEach(is_op("Asinh"), targets.refuse))
    fallback = tb.bisect(model, np.zeros(8, "f4"), target=target, **QUICK).fallback
    assert names(fallback)[-1] == (True, ["Y"])
    low, usual, high = fallback.parts[-1].profile["a"]
    assert (low[0], usual[0]) == (1, 8) and high[0] >= 16
    assert "each part was judged on what it was fed" in fallback.description


def test_a_length_that_a_loop_gives_has_room_to_grow_and_the_users_own_has_none():
    graph = """(float[n, 8] x) => (float[?, ?, 64] y) {
        m = ReduceMax <keepdims = 0> (x) a = Abs(m) c = Ceil(a) turns = Cast <to = 7> (c)
        rows = Loop(turns, yes) <body = b (int64 i, bool go) => (bool on, float[n, 8] row) {
            on = Identity(go) row = Neg(x) }>
        y = MatMul(rows, w) }"""
    model, target = parse(graph, yes=True, w=normal(8, 64)), AtEach(is_op("Loop"), targets.refuse)
    x, profile = np.full((2, 8), 3, "f4"), {"n": (2, 2, 5)}
    report = tb.bisect(model, x, profile=profile, target=targets.Compiled(target), **QUICK)
    low, usual, high = report.fallback.parts[-1].profile["rows"]
    # The further inputs reach 10 turns.
    assert low[0] <= 1 and (usual[0], high[0]) == (3, 20) and high[1] == 5


def test_a_rewrite_in_a_part_does_not_fix_a_count():
    graph = """(float[6] x) => (float y) {
        u, i, j, c = Unique(x) f = Cast <to = 1> (c) p = Mul(u, f)
        y = ReduceMean <keepdims = 0> (p) }"""
    target = AtEach(is_op("Unique"), targets.refuse, base=AtEach(is_op("ReduceMean")))
    x = np.array([1, 1, 2, 2, 3, 4], "f4")
    fallback = tb.bisect(parse(graph), x, target=targets.Compiled(target), **QUICK).fallback
    assert fallback.run(np.full(6, 2, "f4"))["y"] == 12


def test_a_part_keeps_the_range_of_an_input_that_sets_a_shape(tmp_path):
    graph = "(float[1] x, int64[1] n) => (float[?] file) { a = Asinh(x) e = Expand(a, n) "
    graph += "file = Neg(e) }"
    inputs, profile = {"x": normal(1), "n": np.array([4])}, {"n": ((1,), (4,), (64,))}
    report = tb.bisect(parse(graph), inputs, profile=profile, target=Planted("A"), **QUICK)
    assert report.fallback.parts[1].profile == profile
    assert run_script(report.fallback.save(tmp_path / "p"), inputs, tmp_path)["file"].shape == (4,)


def mixes_named_and_unnamed(node, model, _):
    dims = [dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    kinds = {dim.WhichOneof("value") for dim in dims}
    return node.op_type == "Mul" and {"dim_param", None} <= kinds


def with_scattered_rows(length):
    graph = f"""(float[1, {length}, 8] x, float[1, {length}, 1] r) => (float[1, ?, 8] y) {{
        e = MatMul(x, w) m = Greater(x, one) i = NonZero(m) t = Transpose(i) g = GatherND(x, t)
        s = ScatterND(e, t, g) c = Cast <to = 1> (s) p = Mul(c, r) y = MatMul(p, w) }}"""
    return parse(graph, w=normal(8, 8), one=np.float32(1))


@pytest.mark.parametrize("length", ["n", "?"])
@pytest.mark.parametrize("is_real", [False, True])
def test_no_node_is_blamed_for_the_names_that_we_give_dimensions(length, is_real, request):
    target = targets.Compiled(AtEach(mixes_named_and_unnamed, targets.refuse, base=NO_NON_ZERO))
    if is_real and not request.getfixturevalue("rtx").startswith("TensorRT-RTX 1.7"):
        pytest.skip("only TensorRT-RTX 1.7 is known to fail on such a mixture")
    inputs = {"x": normal(1, 6, 8), "r": normal(1, 6, 1)}
    profile = {name: [(1, n, x.shape[2]) for n in (2, 6, 20)] for name, x in inputs.items()}
    options = {"profile": profile, "target": None if is_real else target}
    report = tb.bisect(with_scattered_rows(length), inputs, **options, **QUICK)
    assert [cause.nodes for cause in report.causes] == [["I"]]
    assert [part.is_on_target for part in report.fallback.parts] == [True, False, True]


@pytest.mark.parametrize("axis", ["", "<axis = 0>"])
def test_unique_is_bounded_by_its_operand_though_the_model_refuses_another_extreme(axis):
    """Were every index selected, some would lie outside the table."""
    graph = f"""(int64[12] x) => (float[?, 16] y) {{ m = Less(x, rows) c = Compress(x, m)
        u, i, j, n = Unique {axis} (c) g = Gather(table, u) a = Asinh(g) y = MatMul(a, w) }}"""
    model = parse(graph, rows=np.int64(20), table=normal(20, 16), w=normal(16, 16))
    target = targets.Compiled(AtEach(is_op("Unique", "Asinh"), targets.refuse))
    fallback = tb.bisect(model, np.array([3, 4] * 5 + [99, 99]), target=target, **QUICK).fallback
    assert [shape[0] for shape in fallback.parts[-1].profile["a"]] == [0, 2, 10]
