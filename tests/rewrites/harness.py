"""Hold a rewrite to the reference, on seeded random nodes."""

import os
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.rewrites.draws import Fed, Weight
from trt_bisect.graph import edit, plugins, types
from trt_bisect.rewrites import Known, rewritten
from trt_bisect.tensors import is_narrow_float, widened

NODES = 3 * int(os.environ.get("TRT_BISECT_SEEDS", "3"))
"""How many nodes that a rewrite applies to are checked, out of at most 20 times as many."""
CHECKED = {}
"""The function that draws nodes for each rewrite, by its name."""


def checks(*rewrites):
    """Make a test of a function that draws a node from a generator, for each of these rewrites."""

    def make_test(draw):
        def test():
            for each in rewrites:
                nodes = (draw(np.random.default_rng(seed)) for seed in range(20 * NODES))
                applied = len([*islice((x for x in nodes if _holds(each, x)), NODES)])
                assert applied == NODES, f"{each.name} applied only {applied} times"

        CHECKED.update(dict.fromkeys((each.name for each in rewrites), draw))
        return test

    return make_test


class InModel(NamedTuple):
    """A drawn model, for a rewrite that reads more than its own node."""

    model: onnx.ModelProto
    node: str
    samples: list[dict]


def applies(rewrite, drawn):
    model, _ = model_of(drawn)
    return rewrite.replacement(model, model.graph.node[0], known_of(model)) is not None


def assert_holds(rewrite, drawn):
    assert _holds(rewrite, drawn), f"{rewrite.name} does not apply"


def ops_of(rewrite, drawn):
    """The new nodes, as each one's op and the type of its first result."""
    model, _ = model_of(drawn)
    patched = rewritten(model, {"node": rewrite}, known_of(model))
    known = types.infer(patched, {})
    return {(node.op_type, known[node.output[0]].dtype.name) for node in patched.graph.node}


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


def elements(model):
    """The types of the tensors that its nodes make."""
    known = types.infer(model, {})
    return {known[name].element for node in model.graph.node for name in node.output}


def run(model, feeds, by_evaluator=False):
    """In FP32, as the reference does."""
    wide, feeds = plugins.spelled_out(edit.widen(model)), widened(feeds)
    if by_evaluator:
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(wide).run(None, feeds)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(wide.SerializeToString(), options).run(None, feeds)


def _holds(rewrite, drawn):
    """Whether it applied."""
    if isinstance(drawn, InModel):
        return _holds_in_model(rewrite, *drawn)
    model, feeds = model_of(drawn)
    known = known_of(model)
    patched = rewritten(model, {"node": rewrite}, known)
    if patched.graph.node == model.graph.node:
        assert rewrite.replacement(model, model.graph.node[0], known) is None, "It changes nothing."
        return False
    where = f"{rewrite.name}: {onnx.printer.to_text(model)}"
    assert patched.graph.input == model.graph.input, where
    inferred = onnx.shape_inference.infer_shapes(patched, check_type=True, strict_mode=True)
    names = [node.name for node in patched.graph.node]
    assert "node" in names and len(set(names)) == len(names), where
    expected, actual = run(model, feeds, drawn.by_evaluator), run(patched, feeds)
    is_narrow = any(is_narrow_float(x.dtype) for x in feeds.values())
    tolerance = 1e-2 if is_narrow else 1e-4  # New weights are rounded to the narrow type.
    for value, want, got in zip(inferred.graph.output, expected, actual, strict=True):
        if kind := known.type(value.name):
            assert value.type.tensor_type.elem_type == kind.element, where
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        if want.dtype.kind == "f":
            atol = max(tolerance / 10, drawn.atol)
            np.testing.assert_allclose(got, want, tolerance, atol, err_msg=where)
        else:
            np.testing.assert_array_equal(got, want, err_msg=where)
    return True


def _holds_in_model(rewrite, model, node, samples):
    patched = rewritten(model, {node: rewrite}, known_of(model))
    if patched.graph.node == model.graph.node:
        return False
    where = f"{rewrite.name}: {onnx.printer.to_text(model)}"
    onnx.shape_inference.infer_shapes(patched, check_type=True, strict_mode=True)
    for feeds in samples:
        for got, want in zip(run(patched, feeds), run(model, feeds), strict=True):
            np.testing.assert_allclose(got, want, 1e-6, err_msg=where, strict=True)
    return True
