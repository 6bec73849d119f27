"""Bisect an internal compiler error of TensorRT-RTX 1.4 and 1.7, and save its reproducer.

The fault is that of https://github.com/NVIDIA/TensorRT/issues/4846, among innocent nodes.
Usage: first_bisection.py [FOLDER]
"""

import itertools
import sys
from pathlib import Path

import onnx

import trt_bisect as tb

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
example (float[4, 1, h, w] x, bool flag) => (float[4, 1, 24, 40] y)
<float one = {1}, float two = {2}, int64[4] size = {4, 1, 24, 40}>
{
    [squash] squashed = Tanh(x)
    [scale] scaled = Mul(squashed, two)
    [branch] chosen = If(flag) <
        then_branch = yes () => (float[4, 1, h, w] a) { a = Add(scaled, one) },
        else_branch = no () => (float[4, 1, h, w] b) { b = Add(scaled, two) }
    >
    [swap] swapped = Transpose <perm = [0, 1, 3, 2]> (chosen)
    [resize] resized = Resize <mode = "cubic", coordinate_transformation_mode = "align_corners">
        (swapped, , , size)
    [shift] shifted = Sub(resized, one)
    [gate] y = Sigmoid(shifted)
}
"""
PROFILE = {"x": ((4, 1, 8, 8), (4, 1, 32, 32), (4, 1, 64, 64))}

report = tb.bisect(onnx.parser.parse_model(MODEL), profile=PROFILE)
print(report)
if report.reproducer:
    names = itertools.chain(["reproducer"], (f"reproducer-{n}" for n in itertools.count(2)))
    folder = sys.argv[1] if sys.argv[1:] else next(n for n in names if not Path(n).exists())
    print(f"\nSaved the reproducer in {report.reproducer.save(folder)}/")
