import numpy as np

from tests.rewrites.draws import Drawn, Fed, Weight, any_axis, fed, floats, pick, random_shape
from tests.rewrites.harness import assert_holds, checks
from trt_bisect.rewrites.ops import axes
from trt_bisect.rewrites.shapes import REDUCTIONS


@checks(axes.axis_to_end, axes.axis_to_front, axes.softmax_on_matrix)
def test_softmax(rng):
    opset = pick(rng, 11, 13, 17, 17)
    shape = random_shape(rng, 2, may_be_empty=opset > 13)
    settings = {"axis": pick(rng, None, any_axis(rng, shape), any_axis(rng, shape))}
    return Drawn(pick(rng, *axes.SOFTMAXES), [fed(rng, floats(rng, shape))], settings, opset)


@checks(axes.axis_to_end, axes.axis_to_front)
def test_ops_with_one_axis(rng):
    shape = random_shape(rng, 2, may_be_empty=False)
    x, axis = floats(rng, shape, "f4"), any_axis(rng, shape)
    indices = np.argsort(rng.random(shape), axis)
    count = Weight([int(rng.integers(1, shape[axis] + 1))])
    return pick(
        rng,
        Drawn("TopK", [fed(rng, x), count], {"axis": axis, "largest": pick(rng, 0, 1)}, outputs=2),
        Drawn("ArgMin", [fed(rng, x)], {"axis": axis, "keepdims": pick(rng, 0, 1)}),
        Drawn("CumSum", [fed(rng, x), Weight(axis)], {"reverse": pick(rng, 0, 1)}),
        Drawn("Split", [fed(rng, x), Weight([1, shape[axis] - 1])], {"axis": axis}, outputs=2),
        Drawn("Concat", [fed(rng, x), Weight(-x), x], {"axis": axis}),
        Drawn("GatherElements", [fed(rng, x), indices], {"axis": axis}),
        Drawn("ScatterElements", [x, Weight(indices), -x], {"axis": axis}),
        Drawn("LpNormalization", [fed(rng, x)], {"axis": axis}),
    )


@checks(axes.reduce_at_end, axes.reduce_at_front, axes.other_keepdims)
def test_reductions(rng):
    op, opset = pick(rng, *REDUCTIONS), pick(rng, 11, 13, 18)
    shape = random_shape(rng, 2, may_be_empty=op == "ReduceSum")
    some = rng.permutation(len(shape))[: rng.integers(len(shape))].tolist()
    x, settings = fed(rng, np.abs(floats(rng, shape)) + 1), {"keepdims": pick(rng, None, 0, 1)}
    if opset == 18 or (opset, op) == (13, "ReduceSum"):
        return Drawn(op, [x, Weight(some) if some else None], settings, opset)
    return Drawn(op, [x], settings | {"axes": some or None}, opset)


@checks(axes.transpose_in_steps, axes.transpose_at_higher_rank)
def test_transpose(rng):
    shape = random_shape(rng, 2, 5)
    order = pick(rng, None, rng.permutation(len(shape)).tolist())
    x = floats(rng, shape, pick(rng, "f4", "f2", "i4"))
    return Drawn("Transpose", [fed(rng, x)], {"perm": order}, pick(rng, 9, 13, 21))


@checks(axes.reshape_from_flat)
def test_reshape(rng):
    shape = random_shape(rng, 2, may_be_empty=False)
    target = np.array(pick(rng, [0, -1], [-1, shape[-1]], [*shape[::-1], 1]))
    return Drawn("Reshape", [fed(rng, floats(rng, shape)), pick(rng, target, Weight(target))])


def test_reshape_copies_an_empty_axis():
    x = Fed(np.zeros((2, 0, 3), "f4"), (1,))
    assert_holds(axes.reshape_from_flat, Drawn("Reshape", [x, Weight([0, 0, 3, 1])]))
