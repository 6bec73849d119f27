import numpy as np
import onnx
import pytest

from tests.models import normal
from tests.rewrites.draws import Drawn, Fed, Weight, fed, floats, pick
from tests.rewrites.harness import applies, assert_holds, checks, known_of, run
from trt_bisect.rewrites import rewritten
from trt_bisect.rewrites.ops import resize

COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def any_resize(rng, opset, scales=(0.3, 0.5, 0.75, 1, 1.5, 2, 3), antialias=0, may_crop=False):
    x = floats(rng, [pick(rng, 1, 2, 2, 0), 2, *rng.integers(4, 10, 2)])
    mode = pick(rng, "linear", "cubic", *["nearest"] * (not antialias))
    others = ["half_pixel_symmetric"] * (opset >= 19) + ["tf_crop_and_resize"] * may_crop
    coordinates = pick(rng, *COORDINATES, *others)
    settings = {
        "mode": mode,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": pick(rng, None, "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": pick(rng, None, -0.5),
        "exclude_outside": pick(rng, 0, 1) if mode == "cubic" or antialias else None,
        "antialias": antialias or None,
        "extrapolation_value": pick(rng, None, 7.0),
    }
    factors, axes = np.array([1, 1, *rng.choice(scales, 2)], "f4"), [0, 1, 2, 3]
    if opset >= 18 and (rng.random() < 0.5 or not x.size):
        settings["axes"] = axes = pick(rng, [2, 3], [3, 2], [-2, -1])
    unused = Weight(np.zeros(0, "f4")) if opset < 13 else None
    operands = [fed(rng, x), unused, Weight(factors[axes])]
    crops = coordinates == "tf_crop_and_resize"
    if crops or (rng.random() < 0.5 and (x.size or len(axes) == 2)):
        sizes = (x.shape * factors).astype("i8")[axes]
        operands[2:] = (
            unused,
            pick(rng, Weight(sizes), Weight(sizes), sizes if x.size else Weight(sizes)),
        )
        if len(axes) == 2 and min(axes) > 0 and not crops:  # ONNX Runtime errs on negative axes.
            settings["keep_aspect_ratio_policy"] = pick(rng, None, "not_larger", "not_smaller")
    if crops:
        region = np.array([[0, 0, -0.13, 0.21], [1, 1, 0.83, 1.17]], "f4")
        operands[1] = Weight(region[:, axes].ravel())
    # ONNX Runtime does not crop an axis whose length stays the same.
    return Drawn("Resize", operands, settings, opset, by_evaluator=crops, atol=1e-4)


@checks(resize.resize_as_gathers)
def test_gathers(rng):
    return any_resize(rng, pick(rng, 11, 13, 18, 19, 23), may_crop=True)


@checks(resize.resize_as_gathers)
def test_antialias(rng):
    return any_resize(rng, pick(rng, 18, 19), antialias=1, may_crop=True)


@checks(resize.resize_as_gathers)
def test_older_ops(rng):
    x, scales = floats(rng, (2, 1, 3, 4)), [1.0, 1.0, pick(rng, 1.0, 1.5), pick(rng, 2.0, 2.5)]
    op, opset = pick(rng, ("Upsample", 7), ("Upsample", 9), ("Resize", 10))
    settings = {"mode": pick(rng, "nearest", "linear"), "scales": scales if opset == 7 else None}
    operands = [fed(rng, x, [0]), *[Weight(np.array(scales, "f4"))] * (opset > 7)]
    return Drawn(op, operands, settings, opset)


@checks(resize.resize_without_antialias)
def test_idle_antialias(rng):
    drawn = any_resize(rng, 19, (0.5, 1.5, 2, 2.5, 3), antialias=1)
    drawn.attributes["exclude_outside"] = None
    return drawn


@checks(resize.resize_by_axis, resize.resize_by_other_operand, resize.resize_between_transposes)
def test_other_resizes(rng):
    return any_resize(rng, pick(rng, 11, 13, 18, 19))


@pytest.mark.parametrize(
    ("head", "gathers"),
    [
        ("s = Shape(x) head = Slice(s, zero, two)", 2),
        ("head = Shape<end = 2>(x)", 2),
        ("head = Shape<start = 2>(x)", 4),
    ],
)
def test_sizes_copied_from_the_operand_cost_nothing(head, gathers):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]> g (float[n, c, h, w] x) => (float[?, ?, ?, ?] y)
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[2] tail = {{3, 4}}> {{
            {head}
            sizes = Concat<axis = 0>(head, tail)
            [node] y = Resize<mode = "linear", antialias = 1>(x, , , sizes)
        }}""")
    patched = rewritten(model, {"node": resize.resize_as_gathers}, known_of(model))
    axes = [x.i for node in patched.graph.node if node.op_type == "Gather" for x in node.attribute]
    assert len(axes) == gathers
    feeds = {"x": floats(np.random.default_rng(0), (2, 3, 7, 9), "f4")}
    np.testing.assert_allclose(run(patched, feeds), run(model, feeds, True), atol=1e-5)


def test_a_scale_that_may_keep_the_length_gets_no_resize_of_its_own():
    def node(*dynamic):
        x, scales = Fed(normal(1, 1, 10, 10), dynamic), Weight(np.float32([1, 1, 1.1, 0.7]))
        return Drawn("Resize", [x, None, scales], {"mode": "linear"})

    assert_holds(resize.resize_by_axis, node())
    assert not applies(resize.resize_by_axis, node(2))
