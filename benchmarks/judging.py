"""What judging a long sequence costs, and finding a fault that every block has.

Runs on the CPU, with the test targets of tests/targets.py. These are not TensorRT's results.
"""

import argparse
import time

import numpy as np
import onnx
import onnxruntime

import trt_bisect as tb
from benchmarks.attention import attention_model
from benchmarks.measuring import in_fresh_process, resident_bytes, watching
from tests import targets
from trt_bisect.graph import edit

MOST_RUNS, MOST_BUILDS = 20, 70


def reference_seconds(model, inputs):
    """The best of five runs of the widened model, in a session that is ready, on every core."""
    options, seconds = onnxruntime.SessionOptions(), []
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(edit.widen(model).SerializeToString(), options)
    feeds = {name: array.astype(np.float32) for name, array in inputs.items()}
    for _ in range(5):
        started = time.perf_counter()
        session.run(None, feeds)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def healthy(model, inputs):
    """The whole call, less the time that it waits for the target."""
    floor, started = reference_seconds(model, inputs), time.perf_counter()
    report = tb.bisect(model, inputs, target=tb.OnnxRuntime(), cache=None)
    seconds = time.perf_counter() - started - report._counts.waited
    print(f"{report.verdict} in {seconds:.1f} s: {seconds / floor:.0f} runs of {floor:.2f} s.")
    return report.verdict == "match" and seconds <= MOST_RUNS * floor


def cost(*sizes):
    """Give a healthy call's seconds without the target's, and the peak memory of all processes."""
    model, inputs = attention_model(*sizes)
    started = time.perf_counter()
    with watching(resident_bytes) as memory:
        report = tb.bisect(model, inputs, target=tb.OnnxRuntime(), cache=None)
    assert report.verdict == "match", report
    return time.perf_counter() - started - report._counts.waited, max(map(sum, memory))


def tenfold():
    """Each pair of attention models differs tenfold in one thing."""
    pairs = {
        "tokens": ((4, 150, 1024, 8), (4, 1500, 1024, 8)),
        "weights": ((4, 128, 1024, 8), (4, 128, 3240, 8)),
    }
    worst = 0
    for name, pair in pairs.items():
        small, large = (np.array(in_fresh_process(cost, *sizes)) for sizes in pair)
        print(
            f"Ten times the {name}: {small[0]:.1f} to {large[0]:.1f} s, "
            f"{small[1] / 1e9:.1f} to {large[1] / 1e9:.1f} GB."
        )
        worst = max(worst, *large / small)
    return worst <= 10


def repeated(blocks=12):
    model, inputs = attention_model(blocks, 16, 32, 2, np.float32)
    target = targets.healthy
    for block in range(blocks):
        target = targets.fused(f"b{block}/gate", f"b{block}/gated", base=target)
    report = tb.bisect(model, inputs, target=target, cache=None)
    counts = [len(cause.nodes) for cause in report.causes]
    print(f"{report.verdict} in {report.builds} builds. Nodes of each cause: {counts}.")
    return counts == [blocks] and report.builds <= MOST_BUILDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", help="a healthy case's folder, to judge it instead")
    folder = parser.parse_args().case
    if folder:
        return not healthy(onnx.load(f"{folder}/model.onnx"), dict(np.load(f"{folder}/inputs.npz")))
    return not all([healthy(*attention_model(4, 1500, 384, 6)), tenfold(), repeated()])


if __name__ == "__main__":
    raise SystemExit(main())
