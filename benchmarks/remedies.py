"""Bisect a model that does not build, and serve its remedy on inputs that the call did not see.

CASE is a folder as for cases.py, with those inputs in frames/. A fallback runs through its saved
run.py. A model with random weights may magnify rounding beyond any comparison, so each engine is
also held against ONNX Runtime on what it was fed.
"""

import argparse
import runpy
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import trt_bisect as tb
from benchmarks.cases import profile_of, show, show_head
from trt_bisect.backends.base import Job
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.report.reproducer import as_list

COLUMNS = "Frame", "Seconds", "Shape of the first output", "Relative error", "Of each engine"


def built(backend, model, sample, profile=None):
    backend._start(0)
    run = backend._build(Job(model.SerializeToString(), [sample], as_list(profile)), lambda _: None)
    return lambda inputs: run(inputs, Stopwatch(False))


def error(expected, actual):
    if any(x.shape != actual[name].shape for name, x in expected.items()):
        return "other shapes"
    return f"{largest_relative_error(expected, actual):.2g}"


def of_each_engine(script, saved, inputs):
    values, errors = dict(inputs), []
    for part, described in zip(saved.parts, saved.manifest["parts"], strict=True):
        values |= (results := part(fed := script["typed"](values, described["inputs"])))
        if described["runtime"] == "target":
            is_outside = getattr(part, "spare", None)
            errors.append(error(script["OnOnnxRuntime"](described)(fed), results))
            errors[-1] += " (it has left its profile)" if is_outside else ""
    return ", ".join(errors)


def serving(report, sample, folder, on_cpu):
    """Give the function that runs the remedy, and one that checks each of its engines."""
    if fix := report.workaround:
        backend = tb.OnnxRuntime() if on_cpu else fix.target
        return built(backend, fix.model, sample, fix.profile), lambda _: ""
    if not report.fallback:
        sys.exit("There is no remedy.")
    script = runpy.run_path(str(report.fallback.save(folder / "parts") / "run.py"))
    saved = script["Model"](only_onnxruntime=on_cpu)
    return saved, partial(of_each_engine, script, saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path, metavar="CASE")
    parser.add_argument("--carry", nargs=2, metavar=("OUTPUT", "INPUT"), help="to the next frame")
    parser.add_argument("--only-onnxruntime", action="store_true", help="serve it with no GPU")
    parser.add_argument("--max-seconds", type=float)
    args = parser.parse_args()
    file, sample = args.case / "model.onnx", dict(np.load(args.case / "inputs.npz"))
    options = {"profile": profile_of(args.case), "max_seconds": args.max_seconds, "cache": None}
    started = time.perf_counter()
    report = tb.bisect(file, sample, progress=False, **options)
    print(f"{report}\n\n{time.perf_counter() - started:.0f} s and {report.builds} builds\n")
    reference, theirs, ours = built(tb.OnnxRuntime(), onnx.load(file), sample), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        remedy, check = serving(report, sample, Path(folder), args.only_onnxruntime)
        show_head(COLUMNS)
        for frame in sorted(args.case.glob("frames/*.npz")):
            inputs, started = dict(np.load(frame)), time.perf_counter()
            actual, seconds = remedy(inputs | ours), time.perf_counter() - started
            expected = reference(inputs | theirs)
            shape = next(iter(actual.values())).shape
            show(frame.stem, f"{seconds:.2f}", shape, error(expected, actual), check(inputs | ours))
            if args.carry:
                theirs, ours = ({args.carry[1]: x[args.carry[0]]} for x in (expected, actual))


if __name__ == "__main__":
    main()
