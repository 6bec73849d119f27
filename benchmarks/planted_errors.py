"""The smallest error that is caught in one node of a pretrained model, by op and precision.

Each node gets the operands that it has in the model. Its result is rounded as a sound kernel
would leave it, scaled by 1 + error, and judged as the search judges a node's own error.
Runs on the CPU, on the cases of export_pretrained.py. These are not TensorRT's results.
"""

import argparse
import bisect
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

import trt_bisect as tb
from tests import targets
from trt_bisect.graph import edit
from trt_bisect.judge import ErrorBound, OwnErrors, Reference
from trt_bisect.loading.case import load_case
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import cast
from trt_bisect.trials.runner import Runner

ERRORS = (1e-5, 1e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
PRODUCTS = ("Conv", "Gemm", "MatMul")
OPS = (*PRODUCTS, "Add", "Erf", "LayerNormalization", "Mul", "Relu", "Softmax")


def smallest_caught(cutter, index):
    test_case = cutter.test_case(cutter.runnable([index]))
    model, inputs, name = test_case.model, test_case.inputs, cutter.graph.writes[index][0]
    bound = ErrorBound(cutter.reference, model, inputs, "tf32", forgive_overflow=True)
    sound = cutter.values.typed(name, bound.expected[name])
    precision = "FP16" if sound.dtype == np.float16 else "FP32"
    if precision == "FP32" and cutter.graph.op(index) in PRODUCTS:
        sound = targets.tf32(edit.copy(model), inputs, None)[name]
    assert bound.agrees({name: sound}), f"a false alarm at {name}"

    def planted(error):
        return {name: cast(sound.astype(float) * (1 + error), sound.dtype)}

    first = bisect.bisect_left(ERRORS, True, key=lambda error: not bound.agrees(planted(error)))
    # This is how the search judges, but it keeps no draw from one error to the next.
    own = OwnErrors(cutter.reference, model, inputs, "tf32", forgive_overflow=True)
    caught = (error for error in ERRORS[first:] if own.measure(planted(error))[name].is_wrong)
    return precision, next(caught, np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+", help="folders")
    parser.add_argument("--ops", nargs="+", default=OPS)
    parser.add_argument("--most", type=int, default=12, help="nodes of one op, for each model")
    args = parser.parse_args()
    found = defaultdict(list)
    with Runner(tb.OnnxRuntime()) as runner:
        for folder in args.cases:
            case = load_case(folder / "model.onnx", folder / "inputs.npz")
            cutter = Cutter(case.graph, case.samples[0], [], Reference(runner))
            for op in args.ops:
                nodes = [i for i in cutter.main_nodes(cutter.whole.nodes) if case.graph.op(i) == op]
                nodes = [i for i in nodes if is_float(cutter.values[case.graph.writes[i][0]])]
                for place in np.linspace(0, len(nodes) - 1, min(args.most, len(nodes)), dtype=int):
                    precision, error = smallest_caught(cutter, nodes[place])
                    found[op, precision].append(error)
    print("| Op | Precision | Nodes | Smallest caught: median | Worst | 1% is caught in |")
    print("|---|---|---|---|---|---|")
    for (op, precision), errors in sorted(found.items()):
        figures = (
            f"{100 * x:g}%" if x < np.inf else "none"
            for x in (statistics.median_high(errors), max(errors))
        )
        row = op, precision, len(errors), *figures, sum(error <= 0.01 for error in errors)
        print("|", " | ".join(map(str, row)), "|")


def is_float(array):
    return array.dtype.kind == "f" and array.any()


if __name__ == "__main__":
    main()
