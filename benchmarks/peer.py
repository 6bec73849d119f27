"""Polygraphy's documented chain for reducing a model that gives wrong values."""

import re
import subprocess
import sys

import numpy as np
import onnx

from trt_bisect.report.polygraphy_files import write_inputs

# Importing PyTorch would slow every check.
_POLYGRAPHY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())",
]


def prepare(case, folder):
    write_inputs(folder / "inputs.json", dict(np.load(case / "inputs.npz")))


def reduce(case, folder, tolerance, flags):
    """The reduced model, and the number of nodes in each of its builds. Call `prepare` first."""
    model = case.resolve() / "model.onnx"

    def polygraphy(words, *more):
        with (folder / "log").open("a") as log:
            command = [*_POLYGRAPHY, *words.split(), *map(str, more)]
            subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True)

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
