"""Find the NaNs that TensorRT may lose, by taking 0 * x and x - x for 0, and x / x for 1."""

from collections.abc import Iterable, Iterator

import numpy as np

from trt_bisect.judge.causes.what_if import WhatIf
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import is_float

_FOLDS = {"Mul": ("0 * x", 0), "Sub": ("x - x", 0), "Div": ("x / x", 1)}


def folded_nans(values: ModelValues, nodes: Iterable[int]) -> Iterator[WhatIf]:
    graph = values.graph
    constant = graph.data_free(shapes=True)
    for index in sorted(nodes):
        node, op = graph.nodes[index], graph.op(index)
        if op not in _FOLDS or not all(name in values for name in (*node.input, *node.output)):
            continue
        result, (left, right) = values[node.output[0]], (values[name] for name in node.input)
        if not is_float(result.dtype) or not (lost := np.isnan(result)).any():
            continue
        if op == "Mul":
            zeros = [values[name] == 0 for name in node.input if name in constant]
            lost = lost & zeros[0] if zeros else lost & False
        elif not np.array_equal(left, right, equal_nan=True):
            continue
        if lost.any():
            form, folded = _FOLDS[op]
            reason = (
                f"It computes {form} where that is NaN. TensorRT may take it for {folded}, "
                "unless it builds with STRICT_NANS."
            )
            cause = Cause("undefined", node.name, reason, is_folded_nan=True)
            yield WhatIf(cause, node.output[0], [np.where(lost, folded, result)])
