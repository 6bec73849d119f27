"""Bisect a planted fault in a model past protobuf's 2 GB limit, and watch the memory.

Runs on the CPU, with a test target of tests/targets.py. These are not TensorRT's results.
Needs psutil, and room on disk for the model.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import trt_bisect as tb
from benchmarks.measuring import resident_bytes, watching
from tests import targets


def write_wide_model(folder, layers, width, dtype=np.float32):
    """Layers of MatMul and Tanh, with their weights written one at a time to an external file."""
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=element, dims=[width, width])
            weight.data_location, offset = TensorProto.EXTERNAL, file.tell()
            matrix = rng.standard_normal((width, width), np.float32) / width**0.5
            length = file.write(matrix.astype(dtype).data)
            for key, value in (("location", "weights.bin"), ("offset", offset), ("length", length)):
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
            product, result = f"matmul{layer}", f"tanh{layer}"
            nodes.append(helper.make_node("MatMul", [last, weight.name], [product], product))
            nodes.append(helper.make_node("Tanh", [product], [result], result))
            last = result
    ends = ([helper.make_tensor_value_info(name, element, [2, width])] for name in ("x", last))
    graph = helper.make_graph(nodes, "wide", *ends, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def measure(path, target):
    started = time.perf_counter()
    with watching(resident_bytes) as memory:
        report = tb.bisect(path, target=target, cache=None)
    return report, max(map(sum, memory)), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--width", type=int, default=4096)
    args = parser.parse_args()
    product, result = (f"{op}{args.layers * 2 // 3}" for op in ("matmul", "tanh"))
    faults = {"shown": targets.Planted(result), "hidden": targets.fused(product, result)}
    print("| Model GB | By marking | Culprit | Builds | Peak GB | Peak / model | Seconds |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = write_wide_model(Path(folder), args.layers, args.width)
        size = path.with_name("weights.bin").stat().st_size
        for kind, target in faults.items():
            report, peak, seconds = measure(path, target)
            assert report.culprit.name == result, report
            print(
                f"| {size / 1e9:.2f} | {kind} | `{result}` | {report.builds} | {peak / 1e9:.1f} "
                f"| {peak / size:.1f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
