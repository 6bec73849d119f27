"""Convert pretrained models beside ModelOpt's AutoCast, and measure both on unseen samples.

FOLDER is that of export_conversions.py. Both tools get the same samples. AutoCast has no tolerance,
so it gets a row for its default and one for the limit that keeps the fewest nodes wide. With no GPU
the engines are only built, and the errors are those of the emulation, which are not TensorRT's.
"""

import argparse
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

import trt_bisect as tb
from benchmarks.cases import show, show_head
from benchmarks.measuring import in_fresh_process
from trt_bisect.graph import Graph, types
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.judge.emulation import emulated
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.shipping import shortfall
from trt_bisect.trials.runner import Runner

COLUMNS = (
    *("Model", "Tool", "Seconds", "Builds", "Nodes wide", "Products wide"),
    *("Floor s", "Unseen: holds", "Unseen: error", "Latency ms"),
)
DATA_LIMITS = (512, 65504)


def samples(folder):
    return [dict(np.load(each)) for each in sorted(folder.glob("*.npz"))]


def ours(case, precision):
    started = time.perf_counter()
    report = tb.convert(case / "model.onnx", case / "given", precision, progress=False)
    seconds = time.perf_counter() - started
    print(report, file=sys.stderr, flush=True)
    return f"trt_bisect: {report.verdict}", f"{seconds:.1f}", report.builds, report.model


def autocast(case, precision, limit):
    from modelopt.onnx.autocast import convert_to_mixed_precision as convert

    options = {"keep_io_types": True, "low_precision_type": precision, "providers": ["cpu"]}
    started = time.perf_counter()
    model = convert(
        str(case / "model.onnx"), calibration_data=str(case / "given"), data_max=limit, **options
    )
    return f"AutoCast, data_max {limit}", f"{time.perf_counter() - started:.1f}", 0, model


def wide_nodes(model, inputs):
    """Count the nodes that compute FP32 from the inputs, and the products among them."""
    graph, known = Graph(model), types.infer(model, inputs)
    floats = {name for name, x in known.items() if x.dtype == np.float32}
    floats -= set(graph.data_free(shapes=True))
    nodes = [x for x in graph.nodes if x.op_type != "Cast" and floats.intersection(x.output)]
    return len(nodes), f"{sum(map(is_product, nodes))} of {sum(map(is_product, graph.nodes))}"


def on_unseen(model, unseen, expected):
    """Build a new engine. Give its seconds, whether it can be shipped, its error and latency."""
    with Runner(tb.TensorRT()) as runner:
        cannot_run, started = runner.capabilities.cannot_run, time.perf_counter()
        outcome = runner.run(model, unseen, timed=not cannot_run and "fastest")
        floor = f"{time.perf_counter() - started:.1f}"
    if outcome.failure:
        return floor, f"no: {outcome.failure.message}", "", ""
    results, latency, note = outcome.results, "", " (emulated)" * bool(cannot_run)
    if cannot_run:
        with Runner(tb.OnnxRuntime()) as runner:
            rounding = emulated(model, types.infer(model, unseen[0]), "fp32", ())
            results = Reference(runner).run_wide(rounding, unseen)
    else:
        latency = f"{1000 * outcome.latencies[0]:.3f}"
    pairs = list(zip(expected, results, strict=True))
    holds = not any(shortfall(want[name], got[name]) for want, got in pairs for name in want)
    error = max(largest_relative_error(*pair) for pair in pairs)
    return floor, "yes" if holds else "no", f"{error:.2g}{note}", latency


def show_rows(cases, precision="fp16"):
    tools = [(ours,), *((autocast, x) for x in DATA_LIMITS if find_spec("modelopt"))]
    show_head(COLUMNS)
    for case in cases:
        unseen, original = samples(case / "unseen"), onnx.load(case / "model.onnx")
        with Runner(tb.OnnxRuntime()) as reference:
            expected = reference.run(original, unseen).results
        for tool, *settings in tools:
            *cells, model = in_fresh_process(tool, case, precision, *settings)
            measured = in_fresh_process(on_unseen, model, unseen, expected)
            show(f"`{case.name}`", *cells, *wide_nodes(model, unseen[0]), *measured)


def cases_in(folder):
    return sorted(each.parent for each in folder.glob("*/unseen"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="fp16")
    args = parser.parse_args()
    show_rows([args.folder / name for name in args.names] or cases_in(args.folder), args.precision)


if __name__ == "__main__":
    main()
