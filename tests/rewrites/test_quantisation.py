import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.models import parse
from tests.rewrites.draws import Drawn, Fed, Weight, fed, floats, integers, pick, random_shape
from tests.rewrites.harness import applies, checks, elements, known_of, run
from trt_bisect.rewrites import rewritten
from trt_bisect.rewrites.ops import quantisation


def scales(rng, shape):
    """Powers of two, so that there are exact ties, and no near ones."""
    return np.asarray(2.0 ** rng.integers(-4, 0, shape), "f4")


def quantiser(rng, op):
    shape, dtype = random_shape(rng), pick(rng, "u1", "u1", "i1")
    axis = int(rng.integers(-len(shape), len(shape)))
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // 2)
    each, settings, opset = pick(
        rng,
        (pick(rng, (), (1,)), {}, pick(rng, 11, 13, 23)),
        ((1,), {}, 19),
        ((shape[axis],), {"axis": axis}, pick(rng, 13, 19)),
        (blocks, {"axis": axis, "block_size": 2}, 21),
    )
    if not all(shape) or (opset == 21 and blocks == [1]):  # ONNX Runtime refuses that block.
        each, settings = (), {}
    zero = pick(rng, integers(rng, each, dtype), np.full(each, 128 * (dtype == "u1"), dtype))
    given = pick(rng, Weight, Weight, Fed)
    if op == "QuantizeLinear":
        x = fed(rng, np.float32(rng.integers(-300, 300, shape) / 16))
    else:
        x = pick(rng, fed(rng, x := integers(rng, shape, dtype)), Weight(x))
    operands = [x, given(scales(rng, each)), given(zero)]
    return Drawn(op, operands[: pick(rng, 2, 3, 3)], settings, opset)


FORMS = quantisation.quantisation_in_floats, quantisation.symmetric_int8, quantisation.scalar_scale


@checks(*FORMS)
def test_quantise(rng):
    return quantiser(rng, "QuantizeLinear")


@checks(*FORMS, quantisation.dequantised_weight)
def test_dequantise(rng):
    return quantiser(rng, "DequantizeLinear")


@checks(quantisation.quantisation_in_floats)
def test_dynamic(rng):
    x = floats(rng, random_shape(rng, may_be_empty=False), "f4")
    x = pick(rng, x, x, np.abs(x), -np.abs(x), 0 * x)
    return Drawn("DynamicQuantizeLinear", [fed(rng, x)], {}, pick(rng, 11, 18), outputs=3)


@checks(quantisation.integer_product_in_floats)
def test_products(rng):
    is_conv, depth, given = pick(rng, 0, 1), pick(rng, 3, 400, 5000), pick(rng, Weight, Fed)
    shapes = (
        [(1, depth, 3), (2, depth, 2)] if is_conv else [(2, pick(rng, 0, 3), depth), (depth, 2)]
    )
    # Large, so that sums pass what FLOAT holds exactly.
    a, b = (integers(rng, shape, "u1") | 192 for shape in shapes)
    each = () if is_conv else pick(rng, (), (2,))
    a_zero, b_zero = (integers(rng, shape, "u1") // 8 for shape in ((), each))
    a, b = fed(rng, a, [0]), Weight(b) if given is Weight else fed(rng, b, [is_conv])
    settings, opset = {"pads": [1, 0]} if is_conv else {}, pick(rng, 10, 11, 21)
    if pick(rng, 0, 1):
        operands = [a, b, a_zero, given(b_zero)][: pick(rng, 2, 4, 4)]
        return Drawn("ConvInteger" if is_conv else "MatMulInteger", operands, settings, opset)
    operands = [
        a,
        scales(rng, ()),
        a_zero,
        b,
        scales(rng, (2,) if is_conv else each),
        given(b_zero),
    ]
    operands += [np.float32(8 * depth), np.uint8(7), *[Weight(np.int32([9000, -9000]))] * is_conv]
    return Drawn("QLinearConv" if is_conv else "QLinearMatMul", operands, settings, opset)


def test_no_uint8_is_left_between_rewritten_nodes():
    model = parse(
        """(float[n, 2] x) => (float[n, 2] y) <int8[2, 2] w = {1, -2, 3, 127}> {
        q, scale, zero = DynamicQuantizeLinear(x)
        product = MatMulInteger(q, w, zero)
        y = DequantizeLinear(product, scale)
    }""",
        21,
    )
    chosen = dict.fromkeys("QY", quantisation.quantisation_in_floats)
    chosen["PRODUCT"] = quantisation.integer_product_in_floats
    patched = rewritten(model, chosen, known_of(model))
    feeds = {"x": floats(np.random.default_rng(0), (5, 2), "f4")}
    assert elements(patched) == {TensorProto.FLOAT, TensorProto.BOOL}
    np.testing.assert_array_equal(run(patched, feeds), run(model, feeds))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_is_rounded_without_an_fp8_tensor(dtype):
    kind = dtype.__name__.replace("_", "")
    model = parse(
        f"""(float[n] x) => (float[n] y) <float s = {{1}}, {kind} z = {{0}}> {{
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }}""",
        21,
    )
    chosen = dict.fromkeys("QY", quantisation.quantisation_in_floats)
    patched = rewritten(model, chosen, known_of(model))
    every = np.arange(256, dtype="u1").view(dtype).astype("f4")
    every = np.sort(every[np.isfinite(every)])
    x = np.concatenate([every, (every[1:] + every[:-1]) / 2, np.float32([1e9, -np.inf, np.nan])])
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(1e9))])
    assert elements(patched) == {TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT32}
    np.testing.assert_array_equal(run(patched, {"x": x}), run(model, {"x": x}, by_evaluator=True))


@pytest.mark.parametrize(
    ("dtype", "scale", "is_exact"),
    [(np.float16, 0.1, True), (np.float16, 600, False), (ml_dtypes.bfloat16, 0.1, False)],
)
def test_a_zero_point_is_not_applied_in_a_type_too_narrow_for_it(dtype, scale, is_exact):
    parameters = [Weight(np.array(scale, dtype)), Weight(np.uint8(3))]
    for op, x in ("QuantizeLinear", np.ones(2, dtype)), ("DequantizeLinear", np.ones(2, "u1")):
        assert applies(quantisation.symmetric_int8, Drawn(op, [x, *parameters], {}, 21)) == is_exact


def test_a_sum_too_long_to_be_exact_is_left_in_integers():
    def node(depth):
        return Drawn("MatMulInteger", [np.full(x, 255, "u1") for x in ((1, depth), (depth, 1))])

    assert applies(quantisation.integer_product_in_floats, node(2**16))
    assert not applies(quantisation.integer_product_in_floats, node(2**16 + 1))
