"""ONNX's own operator tests, with the expected values that the onnx package ships."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


class OperatorTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: dict
    rtol: float
    atol: float

    def with_weights(self):
        """With its later inputs as weights, as exporters write axes, shapes and scales."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        first, *later = self.inputs
        model.graph.initializer.extend(numpy_helper.from_array(self.inputs[n], n) for n in later)
        del model.graph.input[1:]
        model.ir_version = max(model.ir_version, 4)
        return self._replace(model=model, inputs={first: self.inputs[first]})


def operator_tests():
    """Those whose inputs and outputs are all tensors, by name, and how many others there are."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    tests = []
    for case in cases:
        graph = case.model.graph
        if all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            sides = zip((graph.input, graph.output), case.data_sets[0], strict=True)
            arrays = (_by_name(values, given) for values, given in sides)
            name = case.name.removeprefix("test_")
            tests.append(OperatorTest(name, case.model, *arrays, case.rtol, case.atol))
    return tests, len(cases) - len(tests)


def _by_name(values, given):
    arrays = (
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in given
    )
    return {value.name: array for value, array in zip(values, arrays, strict=False)}
