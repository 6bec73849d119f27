"""Judge healthy FP16 models on a CPU target that keeps its sums in FP16, as TensorRT-RTX does.

ONNX Runtime sums in FP32, so as a target it is far easier to judge than an engine. This one's
error on the Whisper-tiny encoder is 0.0066, where ONNX Runtime has 0.0016 and TensorRT-RTX 1.4 has
0.009. Its results are not TensorRT's. Needs PyTorch.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional

import trt_bisect as tb
from benchmarks.cases import profile_of, show, show_head
from trt_bisect.backends.base import Backend, Capabilities

AT_ONCE = 16


def wide(array):
    return None if array is None else torch.tensor(array).float()


def summed(left, right):
    total = 0
    for start in range(0, left.shape[-1], AT_ONCE):
        part = slice(start, start + AT_ONCE)
        total = (total + left[..., part] @ right[..., part, :]).half()
    return total


class MatMul(OpRun):
    def _run(self, a, b):
        is_narrow = a.dtype == np.float16 and b.ndim > 1
        return (summed(wide(a), wide(b)).numpy() if is_narrow else a @ b,)


class Conv(OpRun):
    """Rounds only its result, since the order of a kernel's terms is not known."""

    def _run(self, x, w, b=None, *, strides, pads, dilations, group, **_):
        convolve, padding = getattr(functional, f"conv{x.ndim - 2}d"), pads[: x.ndim - 2]
        y = convolve(wide(x), wide(w), wide(b), strides, padding, dilations, group)
        return (y.numpy().astype(x.dtype),)


def in_fp32(op, function):
    """Make an op that computes in FP32 and rounds its result, as a fused kernel does."""

    def run(_, x, *more, **attributes):
        return (function(wide(x), *map(wide, more), **attributes).numpy().astype(x.dtype),)

    return type(op, (OpRun,), {"_run": run})


OPS = [
    MatMul,
    Conv,
    in_fp32("Erf", torch.erf),
    in_fp32("Softmax", lambda x, axis: x.softmax(axis)),
    in_fp32(
        "LayerNormalization",
        lambda x, w, b=None, *, epsilon, **_: functional.layer_norm(x, w.shape, w, b, epsilon),
    ),
]


@dataclass(frozen=True)
class SumsInFp16(Backend):
    def _start(self, worker):
        return Capabilities("sums in FP16, on the CPU", "tf32")

    def _build(self, job, enter):
        model = ReferenceEvaluator(onnx.load_from_string(job.as_given()), new_ops=OPS)
        known = {}

        def run(sample):
            key = hash(tuple((each.shape, each.tobytes()) for each in sample.values()))
            if key not in known:
                with np.errstate(all="ignore"):
                    known[key] = dict(zip(model.output_names, model.run(None, sample), strict=True))
            return known[key]

        return lambda sample, timed: timed(lambda: run(sample))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+", help="FP16 folders of export_pretrained.py")
    from benchmarks.fp16_sums import SumsInFp16  # A worker must find it by this name.

    show_head(("Model", "Verdict", "Relative error", "Suspects", "Seconds without the target's"))
    for case in parser.parse_args().cases:
        options = {"profile": profile_of(case), "target": SumsInFp16(), "cache": None}
        started = time.perf_counter()
        report = tb.bisect(case / "model.onnx", case / "inputs.npz", progress=False, **options)
        seconds = time.perf_counter() - started - report._counts.waited
        error = max(x["relative_error"] for x in json.loads(report.to_json())["differences"])
        suspects = len(report._tensors._scan.suspects)
        show(f"`{case.name}`", report.verdict, f"{error:.2g}", suspects, f"{seconds:.1f}")


if __name__ == "__main__":
    main()
