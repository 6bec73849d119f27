"""Time a second probe against the bare build and run of its subgraph.

Usage: python -m benchmarks.probes MODEL.onnx INPUTS.npz FIRST_MODULE SECOND_MODULE
"""

import sys
import time

import trt_bisect as tb
from trt_bisect import probing
from trt_bisect.loading.places import span


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def main(model, inputs, *modules):
    for name in modules:
        report, seconds = timed(lambda x=name: tb.probe(model, inputs, start=x, end=x))
        print(f"{name}: {report.verdict} in {seconds:.2f} s")
    cutter, target = probing._bench.cutter, probing._bench.target
    case = cutter.test_case(cutter.runnable(span(cutter.graph, name, name, ()).nodes))
    _, floor = timed(lambda: target.run(case.model, [case.inputs], case.profiles))
    print(f"The last subgraph alone: {floor:.2f} s, on {target.capabilities.description}")


if __name__ == "__main__":
    main(*sys.argv[1:])
