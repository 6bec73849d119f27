"""Hold a rewrite to the reference, on seeded random nodes."""

import os
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from trt_bisect.graph import edit, types
from trt_bisect.rewrites import Known, rewritten

DRAWS = 10 * int(os.environ.get("TRT_BISECT_SEEDS", "4"))
FEWEST_APPLIED = 4
CHECKED = {}
"""The function that draws nodes for each rewrite, by its name."""


@dataclass
class Weight:
    """An operand that is an initializer."""

    value: object


@dataclass
class Fed:
    """An operand that is an input. Its `dynamic` axes may have any size."""

    value: object
    dynamic: tuple = ()


@dataclass
class Drawn:
    """One node. An operand is a Weight, a Fed, an array that is fed, or None."""

    op: str
    operands: list
    attributes: dict = field(default_factory=dict)
    opset: int = 17
    outputs: int = 1
    domain: str = ""
    functions: tuple = ()
    by_evaluator: bool = False
    """Whether ONNX's evaluator gives the expected values, as ONNX Runtime lacks them or errs."""
    atol: float = 0.0


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, least_rank=1, most_rank=4, may_be_empty=True):
    shape = rng.integers(1, 6, rng.integers(least_rank, most_rank + 1)).tolist()
    if shape and may_be_empty and rng.random() < 0.15:
        shape[rng.integers(len(shape))] = 0
    return tuple(shape)


def floats(rng, shape, dtype=None):
    return np.asarray(rng.standard_normal(shape)).astype(dtype or pick(rng, "f4", "f4", "f2"))


def fed(rng, array, may_vary=None):
    """Each of the axes that may vary, which is all by default, is dynamic by chance."""
    axes = range(np.ndim(array)) if may_vary is None else may_vary
    return Fed(array, tuple(axis for axis in axes if rng.random() < 0.35))


def checks(*rewrites):
    """Make a test of a function that draws a node from a generator, for each of these rewrites."""

    def make_test(draw):
        def test():
            for each in rewrites:
                applied = sum(_holds(each, draw, seed) for seed in range(DRAWS))
                assert applied >= FEWEST_APPLIED, f"{each.name} applied only {applied} times"

        CHECKED.update(dict.fromkeys((each.name for each in rewrites), draw))
        return test

    return make_test


def model_of(drawn):
    names = [x if x is None else f"in{slot}" for slot, x in enumerate(drawn.operands)]
    inputs, weights, feeds = [], [], {}
    for name, operand in zip(names, drawn.operands, strict=True):
        if isinstance(operand, Weight):
            weights.append(numpy_helper.from_array(np.asarray(operand.value), name))
        elif operand is not None:
            operand = operand if isinstance(operand, Fed) else Fed(operand)
            feeds[name] = array = np.asarray(operand.value)
            dims = [None if i in operand.dynamic else n for i, n in enumerate(array.shape)]
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            inputs.append(helper.make_tensor_value_info(name, element, dims))
    results = [f"out{slot}" for slot in range(drawn.outputs)]
    attributes = {key: value for key, value in drawn.attributes.items() if value is not None}
    operands = [name or "" for name in names]
    node = helper.make_node(drawn.op, operands, results, "node", domain=drawn.domain, **attributes)
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    opsets = [helper.make_opsetid("", drawn.opset)]
    opsets += [helper.make_opsetid(drawn.domain, 1)] if drawn.domain else []
    graph = helper.make_graph([node], "drawn", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=drawn.functions)
    return model, feeds


def known_of(model):
    """Only what the model itself declares, so that a dynamic axis stays unknown."""
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return Known(types.infer(model, {}).get, weights.get)


def run(model, feeds, by_evaluator=False):
    """In FP32, as the reference does."""
    wide = edit.widen(model)
    narrow = (np.float16, ml_dtypes.bfloat16)
    feeds = {name: x.astype("f4") if x.dtype in narrow else x for name, x in feeds.items()}
    if by_evaluator:
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(wide).run(None, feeds)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(wide.SerializeToString(), options).run(None, feeds)


def _holds(rewrite, draw, seed):
    """Whether it applied."""
    drawn = draw(np.random.default_rng(seed))
    model, feeds = model_of(drawn)
    known, where = known_of(model), f"{rewrite.name}, seed {seed}: {onnx.printer.to_text(model)}"
    if rewrite.replacement(model, model.graph.node[0], known) is None:
        return False
    patched = rewritten(model, {"node": rewrite}, known)
    assert patched.graph.node != model.graph.node, where
    assert patched.graph.input == model.graph.input, where
    inferred = onnx.shape_inference.infer_shapes(patched, check_type=True, strict_mode=True)
    names = [node.name for node in patched.graph.node]
    assert "node" in names and len(set(names)) == len(names), where
    expected, actual = run(model, feeds, drawn.by_evaluator), run(patched, feeds)
    is_narrow = any(x.dtype in (np.float16, ml_dtypes.bfloat16) for x in feeds.values())
    tolerance = 1e-2 if is_narrow else 1e-4  # New weights are rounded to the narrow type.
    for value, want, got in zip(inferred.graph.output, expected, actual, strict=True):
        if kind := known.type(value.name):
            assert value.type.tensor_type.elem_type == kind.element, where
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        rtol, atol = (tolerance, tolerance / 10) if want.dtype.kind == "f" else (0, 0)
        np.testing.assert_allclose(got, want, rtol, max(atol, drawn.atol), err_msg=where)
    return True
