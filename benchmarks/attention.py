"""Transformer blocks with seeded random weights, for the benchmarks that need no PyTorch."""

import numpy as np
from onnx import helper, numpy_helper


def attention_model(blocks, tokens, width, heads, dtype=np.float16):
    """The model and its inputs. Node `b3/softmax` writes the tensor of that name."""
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"

    def weight(array):
        array = np.asarray(array)
        array = array.astype(dtype) if array.dtype.kind == "f" else array
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def emit(op, name, *operands, **attributes):
        name = f"b{block}/{name}"
        nodes.append(helper.make_node(op, operands, [name], name, **attributes))
        return name

    def linear(name, x, rows, columns):
        product = emit("MatMul", name, x, weight(rng.normal(0, rows**-0.5, (rows, columns))))
        return emit("Add", f"{name}_bias", product, weight(rng.normal(0, 0.1, columns)))

    def normalised(name, x):
        return emit("LayerNormalization", name, x, weight(np.ones(width)), weight(np.zeros(width)))

    def by_head(name, x, order):
        shape = weight([1, tokens, heads, width // heads])
        split = emit("Reshape", f"{name}_split", linear(name, x, width, width), shape)
        return emit("Transpose", f"{name}_heads", split, perm=order)

    for block in range(blocks):  # noqa: B007 - `emit` reads it.
        x = normalised("norm1", last)
        query, value = (by_head(name, x, [0, 2, 1, 3]) for name in ("query", "value"))
        scores = emit("MatMul", "scores", query, by_head("key", x, [0, 2, 3, 1]))
        scaled = emit("Mul", "scaled", scores, weight((width // heads) ** -0.5))
        mixed = emit("MatMul", "mixed", emit("Softmax", "softmax", scaled, axis=-1), value)
        tokens_first = emit("Transpose", "tokens", mixed, perm=[0, 2, 1, 3])
        joined = emit("Reshape", "joined", tokens_first, weight([1, tokens, width]))
        last = emit("Add", "skip1", last, linear("out", joined, width, width))
        up = linear("up", normalised("norm2", last), width, 4 * width)
        gated = emit("Mul", "gated", up, emit("Sigmoid", "gate", up))
        last = emit("Add", "skip2", last, linear("down", gated, 4 * width, width))
    element, shape = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), (1, tokens, width)
    ends = ([helper.make_tensor_value_info(name, element, shape)] for name in ("x", last))
    graph = helper.make_graph(nodes, "attention", *ends, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model, {"x": rng.standard_normal(shape).astype(dtype)}
