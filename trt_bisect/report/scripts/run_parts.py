#!/usr/bin/env python3
"""Run the model whose parts are in this folder, each on TensorRT or on ONNX Runtime.

    python run.py inputs.npz outputs.npz

    from run import Model
    outputs = Model()({"x": x})

Needs only NumPy, ONNX Runtime and TensorRT (or TensorRT-RTX), on Python 3.6. Each engine is built
on the first call, and never again. A part whose inputs fall outside its profile runs on ONNX
Runtime for that call, with a warning.
"""

import argparse
import importlib
import json
import sys
import warnings
import zipfile
from pathlib import Path
from typing import (
    Any,
    Dict,
    List,
    Optional,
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
        self.part, self.session, self.profile = part, session, dict(part["profile"])
        self.by_value = list(part["by_value"])  # The inputs whose values set a shape.
        self.engine: Any = None
        self.spare: Optional[OnOnnxRuntime] = None

    def __call__(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        if self.engine is None:
            self.load(inputs)
        names = outside(self.profile, self.by_value, inputs)
        if not names:
            return run(self.engine, inputs, 0)
        if self.spare is None:
            file = self.part["file"]
            warnings.warn(
                f"{names!a} of {file} left the profile, so it runs on ONNX Runtime.", stacklevel=3
            )
            self.spare = OnOnnxRuntime(self.part)
        return self.spare(inputs)

    def load(self, inputs: Dict[str, Any]) -> None:
        case = {**self.part, "profiles": [self.profile]}
        self.engine = self.session.load(self.session.build(HERE / case["file"], case, inputs))
        # If the profile leaves out an input that sets a shape, the engine takes only these values.
        for name in (n for n in inputs if n not in self.profile and self.engine.sets_shape(n)):
            self.profile[name] = dict.fromkeys(("min", "max"), inputs[name].ravel().tolist())
            self.by_value.append(name)


def outside(profile: Dict[str, Any], by_value: Sequence[str], inputs: Dict[str, Any]) -> List[str]:
    """Name the inputs that the profile does not admit."""
    names = []
    for name, bounds in profile.items():
        now = np.array(inputs[name].ravel() if name in by_value else inputs[name].shape)
        if len(now) != len(bounds["min"]) or ((now < bounds["min"]) | (now > bounds["max"])).any():
            names.append(name)
    return names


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


def typed(values: Dict[str, Any], dtypes: Dict[str, Optional[str]]) -> Dict[str, Any]:
    lacking = [name for name in dtypes if name not in values]
    if lacking:
        raise ValueError(f"There is no array for {lacking!a}. Give one for each input, by name.")
    return {n: np.asarray(values[n], dtype) if dtype else values[n] for n, dtype in dtypes.items()}


def storable(value: Any) -> Any:
    """Give an array that loads without pickle. A sequence or a map becomes JSON text."""
    if not isinstance(value, np.ndarray):
        return np.array(json.dumps(value, default=np.ndarray.tolist))
    return value.astype(str) if value.dtype == object else value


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
                    np.save(file, storable(array))
    except (OSError, ValueError, BisectError, RuntimeFailure) as error:
        sys.exit(str(error))
    except StepFailed as error:
        sys.exit("The {} step fails: {}".format(*error.args))


if __name__ == "__main__":
    main()
