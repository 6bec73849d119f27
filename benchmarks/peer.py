"""Polygraphy's documented chains for reducing a model, and for finding layers to keep wide."""

import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx
import psutil

import trt_bisect as tb
from benchmarks.cases import profile_of
from trt_bisect.report.polygraphy_files import write_inputs

# Importing PyTorch would slow every check.
_POLYGRAPHY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())",
]


def target_and_flags(tactic_sources):
    """Give the same settings for both tools. Polygraphy's own default is TF32 off."""
    if not tactic_sources:
        return tb.TensorRT(), []
    flags = ["--tactic-sources", *tactic_sources.lower().split(",")]
    return tb.TensorRT(tf32=False, tactic_sources=tactic_sources), flags


def prepare(case, folder):
    write_inputs(folder / "inputs.json", dict(np.load(case / "inputs.npz")))


def reduce(case, folder, tolerance, flags, seconds):
    """The reduced model, and the number of nodes in each of its builds. Call `prepare` first.

    Raises TimeoutExpired after `seconds`.
    """
    model, end = case.resolve() / "model.onnx", time.monotonic() + seconds
    polygraphy = partial(_run, folder, end)
    if profile_of(case):  # Its guide says to freeze dynamic shapes.
        shapes = (f"{name}:{list(x.shape)}" for name, x in np.load(case / "inputs.npz").items())
        options = "-o frozen.onnx --fold-constants --override-input-shapes"
        polygraphy(
            "surgeon sanitize", model, *options.split(), *(x.replace(" ", "") for x in shapes)
        )
        model = "frozen.onnx"
    marked = "--onnxrt --load-inputs inputs.json --onnx-outputs mark all --save-outputs golden.json"
    polygraphy("run", model, *marked.split())
    polygraphy("data merge inputs.json golden.json -o layerwise.json")
    check = (
        "run polygraphy_debug.onnx --trt --load-inputs layerwise.json --load-outputs golden.json"
    )
    check = [*_POLYGRAPHY, *check.split(), "--atol", tolerance, "--rtol", tolerance, *flags]
    built = []
    for source, mode in ((model, "bisect"), ("bisect.onnx", "linear")):
        options = f"--mode {mode} -o {mode}.onnx --save-debug-replay {mode}.json"
        # Without the pattern, any error of a check would count as the fault.
        options += " --load-inputs layerwise.json --fail-regex Difference.exceeds --check"
        polygraphy("debug reduce", source, *options.split(), *check)
        replay = folder / f"{mode}.json"
        text = replay.read_text() if replay.exists() else ""
        built += map(int, re.findall(r'"num_nodes": (\d+)', text))
    return onnx.load(folder / "linear.onnx"), built


def precision(case, folder, tolerance, flags, seconds):
    """The log of `debug precision`, which leaves each engine that passed among its artifacts."""
    model = case.resolve() / "model.onnx"
    polygraphy = partial(_run, folder, time.monotonic() + seconds)
    polygraphy("run --onnxrt --load-inputs inputs.json --save-outputs golden.json", model)
    check = "run polygraphy_debug.engine --trt --load-inputs inputs.json --load-outputs golden.json"
    check = [*_POLYGRAPHY, *check.split(), "--atol", tolerance, "--rtol", tolerance]
    options = "-vv --fp16 --load-timing-cache timings --save-timing-cache timings"
    options += " --artifacts polygraphy_debug.engine --check"
    polygraphy("debug precision", model, *flags, *options.split(), *check)
    return (folder / "log").read_text()


def _run(folder, end, words, *more):
    command = [*_POLYGRAPHY, *words.split(), *map(str, more)]
    with (folder / "log").open("a") as log:
        step = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        if status := step.wait(end - time.monotonic()):
            raise subprocess.CalledProcessError(status, command)
    finally:
        if step.poll() is None:
            for each in [step, *psutil.Process(step.pid).children(recursive=True)]:
                each.kill()
            step.wait()
