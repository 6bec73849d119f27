#!/usr/bin/env python3
"""Run the model whose parts are in this folder, each on TensorRT or on ONNX Runtime.

    python run.py inputs.npz outputs.npz

    from run import Model
    outputs = Model()({"x": x})

Needs only NumPy, ONNX Runtime and TensorRT (or TensorRT-RTX), on Python 3.6. Each engine is built
on the first call. It is built again, with a wider profile, if a shape falls outside its profile.
"""

import argparse
import importlib
import json
import sys
import zipfile
from pathlib import Path
from typing import (
    Any,
    Dict,
    Sequence,
)

import numpy as np

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.report.scripts.engine import Session, StepFailed, has_gpu, installed, run

HERE = Path(__file__).resolve().parent


class OnOnnxRuntime:
    def __init__(self, part: Dict[str, Any]) -> None:
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()  # As it was checked.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        file, self.names = str(HERE / part["file"]), list(part["outputs"])
        self.session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def __call__(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        return dict(zip(self.names, self.session.run(self.names, inputs)))


class OnTensorRT:
    def __init__(self, part: Dict[str, Any], session: Session) -> None:
        self.part, self.session, self.profile = part, session, part["profile"]
        self.engine: Any = None
        self.by_value = part["by_value"]  # The inputs whose values set a shape.

    def __call__(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        if self.engine is None or self.widened(inputs) != self.profile:
            try:
                self.load(self.widened(inputs, room=2), inputs)  # So that builds stay rare.
            except (StepFailed, RuntimeFailure):  # The part may not be valid at those corners.
                self.load(self.widened(inputs), inputs)
        return run(self.engine, inputs, self.engine.profile_for(inputs))

    def load(self, profile: Dict[str, Any], inputs: Dict[str, Any]) -> None:
        case = {**self.part, "profiles": [profile]}
        self.engine = self.session.load(self.session.build(HERE / case["file"], case, inputs))
        self.profile = profile
        self.by_value = [n for n in inputs if n in self.by_value or self.engine.sets_shape(n)]
        self.profile = self.widened(inputs)

    def widened(self, inputs: Dict[str, Any], room: int = 1) -> Dict[str, Any]:
        """The profile, with each bound that these inputs pass moved `room` times as far."""
        profile = {}
        for name in dict.fromkeys([*self.profile, *self.by_value]):
            now = np.array(inputs[name].ravel() if name in self.by_value else inputs[name].shape)
            old = self.profile.get(name, dict.fromkeys(("min", "opt", "max"), now.tolist()))
            low = np.where(now < old["min"], np.minimum(now, -(-now // room)), old["min"])
            high = np.where(now > old["max"], np.maximum(now, now * room), old["max"])
            profile[name] = {"min": low.tolist(), "opt": old["opt"], "max": high.tolist()}
        return profile


class Model:
    def __init__(self, plugins: Sequence[str] = (), *, only_onnxruntime: bool = False) -> None:
        """`only_onnxruntime` is for trying the parts on a machine with no GPU."""
        self.manifest = json.loads((HERE / "fallback.json").read_text(encoding="utf-8"))
        settings = None if only_onnxruntime else self.manifest["settings"]
        if settings:
            product = installed(settings["product"])
            if not product or not has_gpu():
                sys.exit("This needs TensorRT and a GPU. Without them, add --only-onnxruntime.")
            session = Session(importlib.import_module(product), settings, list(plugins))
        self.parts = [
            OnTensorRT(part, session)
            if settings and part["runtime"] == "target"
            else OnOnnxRuntime(part)
            for part in self.manifest["parts"]
        ]

    def __call__(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        values = typed(inputs, self.manifest["inputs"])
        for number, part in enumerate(self.manifest["parts"]):
            values.update(self.parts[number](typed(values, part["inputs"])))
        return typed(values, self.manifest["outputs"])


def typed(values: Dict[str, Any], dtypes: Dict[str, str]) -> Dict[str, Any]:
    lacking = [name for name in dtypes if name not in values]
    if lacking:
        raise ValueError(f"There is no array for {lacking!a}. Give one for each input, by name.")
    return {name: np.asarray(values[name], dtype) for name, dtype in dtypes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the model in parts.")
    parser.add_argument("inputs", help="an .npz file with an array for each input")
    parser.add_argument("outputs", help="the new .npz file to write")
    parser.add_argument("--plugins", nargs="+", default=(), help="plugin libraries")
    parser.add_argument("--only-onnxruntime", action="store_true", help="use no GPU")
    args = parser.parse_args()
    if Path(args.outputs).exists():
        sys.exit(f"{args.outputs!a} exists already. Remove it, or give a new name.")
    try:
        model = Model(args.plugins, only_onnxruntime=args.only_onnxruntime)
        outputs = model(dict(np.load(args.inputs)))
        with zipfile.ZipFile(args.outputs, "x") as archive:  # savez refuses some names.
            for name, array in outputs.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as file:
                    np.save(file, array)
    except (OSError, ValueError, BisectError, RuntimeFailure) as error:
        sys.exit(str(error))
    except StepFailed as error:
        sys.exit("The {} step fails: {}".format(*error.args))


if __name__ == "__main__":
    main()
