"""Put nodes that real TensorRT gets wrong into a healthy model, two thirds of the way in."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Each reads `graft/x` and writes `graft/y`, and comes with the shapes of both and its culprit.
# From generated_487: wrong on TensorRT-RTX 1.4, unless the tensor between the two is marked.
HIDDEN = (
    (12, 4, 2, 9),
    96,
    "graft/slice",
    [
        ("ReduceMean", "mean", ["x"], {"axes": [3]}),
        ("Slice", "slice", ["mean", [0], [-999], [3], [-2]], {}),
    ],
)
# From logsumexp_large: inf on TensorRT-RTX 1.4 and 8.5. The rest keeps that finite, and large
# enough for a fixed tolerance to tell it from a convolutional model's rounding.
SHOWN = (
    (2, 8),
    2,
    "graft/lse",
    [
        ("Add", "shift", ["x", 240.0], {}),
        ("ReduceLogSumExp", "lse", ["shift"], {"axes": [1], "keepdims": 0}),
        ("Sub", "back", ["lse", 240.0], {}),
        ("Min", "limit", ["back", 100.0], {}),
        ("Mul", "signs", ["limit", [1.0, -1.0]], {}),
    ],
)


def grafted(model, fault, after):
    """Flatten the result of a node of type `after`, feed some of it to the fault, add that back.

    The fault computes in FP32, whatever the model's type.
    """
    shape, size, _, steps = fault
    graph = model.graph
    hosts = [index for index, node in enumerate(graph.node) if node.op_type == after]
    position = hosts[len(hosts) * 2 // 3]
    host = graph.node[position]
    result, host.output[0] = host.output[0], "graft/host"
    nodes, (element, width) = [], _kind(model, position, result)

    def operand(value):
        if isinstance(value, str):
            return f"graft/{value}"
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        graph.initializer.append(numpy_helper.from_array(array, f"graft/{len(graph.initializer)}"))
        return graph.initializer[-1].name

    for op, name, operands, attributes in [
        ("Reshape", "flat", ["host", [-1]], {}),
        ("Slice", "some", ["flat", [0], [math.prod(shape)]], {}),
        ("Cast", "floats", ["some"], {"to": TensorProto.FLOAT}),
        ("Reshape", "x", ["floats", list(shape)], {}),
        *steps,
        ("Reshape", "row", [steps[-1][1], [size]], {}),
        ("Cast", "typed", ["row"], {"to": element}),
        ("Tile", "wide", ["typed", [width // size]], {}),
        ("Add", "sum", ["host", "wide"], {}),
    ]:
        inputs, name = list(map(operand, operands)), f"graft/{name}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
    nodes[-1].output[0] = result
    for node in reversed(nodes):
        graph.node.insert(position + 1, node)
    return model


def _kind(model, position, result):
    """Give the element type and the last dimension of the host's result."""
    host = model.graph.node[position]
    host.output[0], renamed = result, host.output[0]
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    host.output[0] = renamed
    tensor = next(value for value in inferred if value.name == result).type.tensor_type
    dims, scale = tensor.shape.dim, (x for x in model.graph.initializer if x.name in host.input)
    return tensor.elem_type, (dims and dims[-1].dim_value) or next(scale).dims[-1]
