"""Repair one model's FP16 or INT8 accuracy, beside a peer at the same tolerance.

CASE is a folder with an FP32 model.onnx and inputs.npz: see export_repairs.py.

typed: a plain conversion to FP16 is repaired. conversions.py has tb.convert and AutoCast.
flag: the FP16 builder flag is repaired.
polygraphy: the same, by `polygraphy debug precision`.
int8: the model is calibrated on CASE/calibration, and the cache is saved beside that.
spoilt: one scale of that cache is spoilt, and the model repaired.
qdq: ONNX Runtime quantises the model on CASE/calibration, and one pair's scale is spoilt.
"""

import argparse
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper

import trt_bisect as tb
from benchmarks import peer
from benchmarks.cases import show, show_head
from trt_bisect.graph import Graph, types
from trt_bisect.judge.difference import largest_relative_error, relative_gap
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.loading.calibration import as_cache, read_cache
from trt_bisect.trials.runner import Runner

SPOILT_BY = 20


class Bench:
    def __init__(self, case, work, tolerance, flags, quantised_ops=None):
        self.case, self.work, self.tolerance, self.flags = case, work, tolerance, flags
        self.quantised_ops = quantised_ops
        self.path, self.inputs = case / "model.onnx", dict(np.load(case / "inputs.npz"))
        self.model = onnx.load(self.path)
        with Runner(tb.OnnxRuntime()) as reference:
            self.expected = reference.run(self.model, [self.inputs]).results[0]

    def measure(self, model, target):
        """On a new engine: whether the tolerance holds, the relative error and the latency."""
        with Runner(target) as runner:
            outcome = runner.run(model, [self.inputs], timed="fastest")
        if outcome.failure:
            return False, outcome.failure.message, ""
        pairs = [(x, outcome.results[0][name]) for name, x in self.expected.items()]
        holds = all(np.allclose(got, x, self.tolerance, self.tolerance) for x, got in pairs)
        error = max(relative_gap(x, got) for x, got in pairs)
        return holds, f"{error:.2g}", f"{1000 * outcome.latencies[0]:.3f}"

    def row(self, tool, seconds, builds, wide, measured=("",) * 3):
        """Only nodes that compute floats from the inputs count, whichever tool names them."""
        graph, known = Graph(self.model), types.infer(self.model, self.inputs)
        floats = {n for n, x in known.items() if x.dtype == np.float32} - set(
            graph.data_free(shapes=True)
        )
        nodes = [x for x in graph.nodes if x.name in wide and floats.intersection(x.output)]
        products = f"{sum(map(is_product, nodes))} of {sum(map(is_product, graph.nodes))}"
        show(self.case.name, tool, f"{seconds:.0f}", builds, len(nodes), products, *measured)

    def ours(self, model, target, **options):
        started = time.perf_counter()
        report = tb.bisect(model, self.inputs, target=target, cache=None, **options)
        seconds, found = time.perf_counter() - started, report.workaround
        print(report, file=sys.stderr, flush=True)
        if found:
            model, target = found.model, found.target
        tool, wide = f"trt_bisect: {report.verdict}", found.nodes if found else ()
        return report, (tool, seconds, report.builds, wide), (model, target)

    def repair(self, model, target, **options):
        limits = {"atol": self.tolerance, "rtol": self.tolerance}
        _, cells, repaired = self.ours(model, target, **limits, **options)
        self.row(*cells, self.measure(*repaired))

    def typed(self, target, **options):
        from onnxruntime.transformers.float16 import convert_float_to_float16

        narrow = convert_float_to_float16(
            onnx.load(self.path), keep_io_types=True, op_block_list=[]
        )
        self.repair(narrow, target, original=self.model, **options)

    def flag(self, target, **options):
        self.repair(self.model, replace(target, fp16=True), **options)

    def polygraphy(self, _, max_seconds, **__):
        peer.prepare(self.case, self.work)
        started = time.perf_counter()
        try:
            log = peer.precision(self.case, self.work, self.tolerance, self.flags, max_seconds)
        except subprocess.TimeoutExpired:
            return show(self.case.name, "Polygraphy", f"over {max_seconds:g}")
        seconds, steps = time.perf_counter() - started, log.split("Selecting first")[1:]
        engines = sorted(self.work.glob("polygraphy_artifacts/good/*"), key=os.path.getmtime)
        if not engines:
            return show(self.case.name, "Polygraphy: no repair", f"{seconds:.0f}", len(steps))
        best = [step for step in steps if "PASSED | Iteration" in step][-1]
        wide = re.findall(r"higher precision: Layer \d+ +\| (.*) \[Op:", best)
        measured = self.measure(self.model, tb.TensorRT(engine=engines[-1]))
        return self.row("Polygraphy", seconds, len(steps), wide, measured)

    def int8(self, target, **options):
        cache, data = self.case / "calibration.cache", self.case / "calibration"
        target = replace(target, int8=True, calibration_cache=cache, calibration_data=data)
        self.row(*self.ours(self.model, target, **options)[1])

    def spoilt(self, target, **options):
        graph, path = Graph(self.model), self.work / "spoilt.cache"
        found = read_cache((self.case / "calibration.cache").read_bytes(), "the cache", graph)
        read = [x.input[0] for x in graph.nodes if is_product(x)]
        name = read[len(read) // 2]
        scales = {**found.scales, name: found.scales[name] / SPOILT_BY}
        path.write_bytes(as_cache(found.header, scales))
        self.mend(self.model, replace(target, int8=True, calibration_cache=path), name, **options)

    def qdq(self, target, **options):
        from onnxruntime import quantization

        files = sorted((self.case / "calibration").iterdir())
        samples = (dict(np.load(each)) for each in files)
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
        symmetric["OpTypesToExcludeOutputQuantization"] = self.quantised_ops or []
        path = self.work / "qdq.onnx"
        quantization.quantize_static(
            self.path,
            path,
            reader,
            per_channel=True,
            op_types_to_quantize=self.quantised_ops,
            extra_options=symmetric,
        )
        model = onnx.load(path)
        options["original"] = self.model
        if self.flags:  # TensorRT 8 and 10 refuse Q/DQ nodes without it.
            target = replace(target, int8=True)
        self.mend(model, target, "nothing", **options)
        pairs = [x for x in model.graph.node if x.op_type == "QuantizeLinear"]
        name = pairs[len(pairs) // 2].input[1]
        (scale,) = (x for x in model.graph.initializer if x.name == name)
        spoilt = np.float32(numpy_helper.to_array(scale) / SPOILT_BY)
        scale.CopyFrom(numpy_helper.from_array(np.asarray(spoilt), name))
        self.mend(model, target, name, **options)

    def mend(self, model, target, spoilt, **options):
        def is_close(expected, actual):
            error = largest_relative_error(expected[0], actual[0])
            return error <= self.tolerance, error

        report, cells, _ = self.ours(model, target, accept_all=is_close, **options)
        self.row(*cells)
        print(f"Spoilt: {spoilt}. {report.workaround.description if report.workaround else ''}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument(
        "ways", nargs="+", choices=("typed", "flag", "polygraphy", "int8", "spoilt", "qdq")
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.02,
        help="atol and rtol; for spoilt and qdq, the relative error",
    )
    parser.add_argument("--max-seconds", type=float, default=600, help="for each tool")
    parser.add_argument("--quantise", nargs="+", metavar="OP", help="for qdq: only their operands")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--tacticSources", help="for TensorRT 8 or 10; also turns TF32 off")
    parser.add_argument("--verbose", action="store_true", help="log each build with its time")
    args = parser.parse_args()
    if args.verbose:
        logging.basicConfig(format="%(relativeCreated)d %(message).300s")
        logging.getLogger("trt_bisect").setLevel(logging.DEBUG)
    target, flags = peer.target_and_flags(args.tacticSources)
    columns = "Model,Tool,Seconds,Builds,Nodes wide,Products wide,Holds,Error,Latency ms"
    show_head(columns.split(","))
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(args.case, Path(work), args.tolerance, flags, args.quantise)
        for way in args.ways:
            getattr(bench, way)(target, max_seconds=args.max_seconds, workers=args.workers)


if __name__ == "__main__":
    main()
