import numpy as np
import pytest

from tests.models import normal, parse
from tests.rewrites.draws import pick
from tests.rewrites.harness import InModel, checks, known_of, run
from trt_bisect.graph import walk
from trt_bisect.rewrites import assumptions, rewritten
from trt_bisect.rewrites.ops import loops

FOREVER = 2**63 - 1


def while_loop(condition, *, turns=FOREVER, start=0, step=1, limit=5, first="yes", kind="int32"):
    """It has a counter, a limit among its states and another from the length of `x`."""
    element = {"int32": 6, "int64": 7}[kind]
    graph = f"""(float[n, 3] x, bool flag) => (float[3] y, float[?, 3] each) {{
        rows = Shape<end=1>(x) length = Squeeze(rows) n = Cast<to={element}>(length)
        t, same, y, each = Loop(turns, {first}, start, limit, h) <body = turn
        (int64 i, bool go, {kind} a, {kind} bound, float[3] s)
        => (bool more, {kind} next, {kind} again, float[3] new, float[3] scanned) {{
            next = Add(step, a) again = Identity(bound) number = Cast<to={element}>(i)
            total = ReduceSum<keepdims=0>(s) f = Cast<to=1>(i) moved = Add(s, f) new = Sin(moved)
            scanned = Neg(new) {condition} }}> }}"""
    numbers = {"start": start, "step": step, "limit": limit}
    numbers = {name: np.array(value, kind) for name, value in numbers.items()}
    constants = {"turns": np.int64(turns), "yes": np.array(True), "zero": np.float32(0)}
    return parse(graph, **numbers, **constants, h=normal(3))


def samples(*flags):
    return [{"x": normal(n, 3), "flag": np.array(flag)} for n in (1, 4, 9) for flag in flags]


@checks(loops.counted_loop, loops.unrolled_loop)
def test_loops_that_counters_end(rng):
    counter, limit = pick(rng, "next", "a", "number"), pick(rng, "limit", "bound", "again", "n")
    comparison = pick(
        rng,
        *(f"{op}({counter}, {limit})" for op in ("Less", "LessOrEqual")),
        *(f"{op}({limit}, {counter})" for op in ("Greater", "GreaterOrEqual")),
    )
    condition = pick(
        rng,
        f"more = {comparison}",
        f"c = {comparison} more = And(go, c)",
        f"c = {comparison} d = Less(next, limit) e = And(c, d) more = Identity(e)",
    )
    model = while_loop(
        condition,
        turns=pick(rng, FOREVER, 3),
        start=pick(rng, 0, -2, 7),
        step=pick(rng, 1, 1, 3),
        limit=pick(rng, 0, 5, 6),
        first=pick(rng, "yes", "yes", "flag"),
        kind=pick(rng, "int32", "int64"),
    )
    return InModel(model, "T", samples(True))


def test_a_counted_loop_may_make_no_turn():
    model = while_loop("more = Less(next, n)", first="flag")
    patched = rewritten(model, {"T": loops.counted_loop}, known_of(model))
    assert "Less" not in map(walk.op, walk.every_node(patched))
    for feeds in samples(False, True):
        (y, each), (want, scanned) = run(patched, feeds), run(model, feeds)
        assert (y.tolist(), len(each)) == (want.tolist(), len(scanned))


@pytest.mark.parametrize("form", [loops.counted_loop, loops.unrolled_loop])
@pytest.mark.parametrize(
    ("condition", "step"),
    [
        ("more = Less(total, zero)", 1),
        ("c = Less(next, limit) d = Less(total, zero) more = And(c, d)", 1),
        ("c = Less(next, limit) d = Less(a, n) more = Or(c, d)", 1),
        ("more = Less(limit, next)", 1),
        ("more = Less(next, number)", 1),
        ("more = Less(next, limit)", -1),
    ],
)
def test_any_other_condition_is_left_alone(form, condition, step):
    model = while_loop(condition, turns=9, step=step)
    assert form.replacement(model, model.graph.node[-1], known_of(model)) is None


def collecting(reader, turns="three", item="new", result="float[] y"):
    graph = f"""(float[n, 2, 3] x) => ({result}, float[2, 3] last) {{
        rows = Shape<end=1>(x) length = Squeeze(rows) empty = SequenceEmpty()
        list, last = Loop({turns}, yes, empty, h) <body = turn
        (int64 i, bool go, seq(float[]) before, float[2, 3] s)
        => (bool more, seq(float[]) after, float[2, 3] new) {{
            more = Identity(go) row = Gather(x, i) new = Add(s, row)
            after = SequenceInsert(before, {item}) }}>
        y = {reader} }}"""
    constants = {"three": np.int64(3), "yes": np.array(True), "end": np.int64(-1)}
    return parse(graph, **constants, h=normal(2, 3))


READERS = [
    *(f"ConcatFromSequence<axis={axis}, new_axis=1>(list)" for axis in (0, 1, 2, -1)),
    *(f"ConcatFromSequence<axis={axis}>(list)" for axis in (0, 1, -2)),
    "SequenceAt(list, end)",
]


@checks(loops.sequence_as_scan_output)
def test_loops_that_collect(rng):
    model = collecting(pick(rng, *READERS), pick(rng, "three", "length"), pick(rng, "new", "row"))
    return InModel(model, "LIST", [{"x": normal(n, 2, 3)} for n in (3, 5)])


@pytest.mark.parametrize("form", [loops.sequence_as_scan_output, loops.unrolled_loop])
@pytest.mark.parametrize("reader", [*READERS, "SequenceLength(list)"])
def test_no_sequence_is_left(form, reader):
    model = collecting(reader, result="int64 y" if "Length" in reader else "float[] y")
    patched, feeds = rewritten(model, {"LIST": form}, known_of(model)), {"x": normal(4, 2, 3)}
    assert not [op for op in map(walk.op, walk.every_node(patched)) if "Sequence" in op]
    for got, want in zip(run(patched, feeds), run(model, feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    is_stacked = form is loops.unrolled_loop or "new_axis" in reader
    assert bool(assumptions(patched)) != is_stacked
