"""How a whole default call grows with the model: nodes built, and our own time and memory.

Without --tensorrt it runs the test targets of tests/targets.py, whose results are not TensorRT's.
It also checks that a second call builds nothing.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import trt_bisect as tb
from benchmarks import grafts
from tests import targets


def residual_model(nodes, rows=2, width=16):
    """Blocks of MatMul, Tanh, Mul and Add, in which an error neither fades nor grows."""
    rng, graph, last = np.random.default_rng(0), [], "x"
    weights = [numpy_helper.from_array(np.float32(0.01), "step")]
    for block in range(nodes // 4):
        matrix = rng.standard_normal((width, width), np.float32) / width**0.5
        weights.append(numpy_helper.from_array(matrix, f"w{block}"))
        product, gate, change, result = (f"{op}{block}" for op in ("matmul", "tanh", "mul", "add"))
        graph += [
            helper.make_node("MatMul", [last, f"w{block}"], [product], product),
            helper.make_node("Tanh", [product], [gate], gate),
            helper.make_node("Mul", [gate, "step"], [change], change),
            helper.make_node("Add", [last, change], [result], result),
        ]
        last = result
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [rows, width])] for n in ("x", last)
    )
    return helper.make_model(
        helper.make_graph(graph, "residual", *ends, weights),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17)],
    )


def planted(nodes, is_hidden, place):
    block = int(nodes // 4 * place)
    culprit = f"add{block}"
    target = targets.fused(f"mul{block}", culprit) if is_hidden else targets.Planted(culprit)
    return residual_model(nodes), target, culprit


def real(nodes, is_hidden):
    fault = grafts.HIDDEN if is_hidden else grafts.SHOWN
    return grafts.grafted(residual_model(nodes, 16, 96), fault, "Add"), tb.TensorRT(), fault[2]


def measure(nodes, is_hidden, args):
    model, target, culprit = (
        real(nodes, is_hidden) if args.tensorrt else planted(nodes, is_hidden, args.place)
    )
    wall, own = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as cache:
        call = partial(tb.bisect, model, target=target, cache=cache, workers=args.workers)
        report = call()
        wall, own = time.perf_counter() - wall, time.process_time() - own
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        assert call().builds == 0
    assert report.culprit.name == culprit, report
    started = time.perf_counter()
    page = f"{len(report._repr_html_()) // 1000} kB in {time.perf_counter() - started:.1f} s"
    return (
        f"| {nodes} | {'hidden' if is_hidden else 'shown'} | {report.builds} "
        f"| {sum(report._counts.sizes) / nodes:.1f} | {own:.1f} | {peak} | {wall:.0f} | {page} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2000, 20000])
    parser.add_argument("--place", type=float, default=2 / 3, help="where the fault lies, 0 to 1")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--tensorrt", action="store_true", help="real faults, on a GPU")
    args = parser.parse_args()
    costs = "Builds | Nodes built / model | Own CPU s | Own MiB | Wall s | HTML page"
    print(f"| Nodes | By marking | {costs} |")
    print("|---" * 8 + "|")
    for nodes in args.sizes:
        for is_hidden in (False, True):
            with ProcessPoolExecutor(1) as fresh:  # So that the peak is this run's alone.
                print(
                    fresh.submit(measure, nodes, is_hidden, args).result(),
                    flush=True,
                )


if __name__ == "__main__":
    main()
