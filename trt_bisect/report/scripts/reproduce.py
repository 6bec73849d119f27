#!/usr/bin/env python3
"""Build and run model.onnx from this folder on TensorRT, and compare with the expected outputs.

Needs only Python 3.6, TensorRT (or TensorRT-RTX) and NumPy. Give plugin files as arguments.
Exit status: 0 the fault is gone, 1 (or a crash) it is still there, 3 this machine cannot tell.

Start reading at check(), near the end. Session.build() makes the engine.
"""

import faulthandler
import importlib
import json
import sys
from pathlib import Path
from typing import (
    Any,
    Dict,
    List,
    Optional,
)

import numpy as np

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable.setup import PRECISION_FLAGS, has_flag
from trt_bisect.report.scripts.engine import Session, StepFailed, has_gpu, installed, run

HERE = Path(__file__).resolve().parent
RUNS = 10  # Some faults come and go.


def mismatch(expected: Any, actual: Any, allowed: Any) -> Optional[str]:
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    want, got = expected.astype("f8"), actual.astype("f8")
    with np.errstate(invalid="ignore"):
        error = np.where(np.isnan(got - want), np.inf, np.abs(got - want))
    error = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, error)
    wrong = error > allowed
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(np.where(wrong, error, -1).argmax(), error.shape)))
    return (
        f"has {wrong.sum()} of {wrong.size} elements wrong; at {at} it is {got[at]}, not {want[at]}"
    )


def admitting(engine: Any, case: Dict[str, Any], inputs: Dict[str, Any]) -> List[int]:
    """List the profiles that admit these inputs. They bound a shape tensor by its values."""

    def admits(name: str, bounds: Dict[str, List[int]]) -> bool:
        sizes = inputs[name].ravel() if engine.sets_shape(name) else inputs[name].shape
        return all(a <= b <= c for a, b, c in zip(bounds["min"], sizes, bounds["max"]))

    found = [n for n, x in enumerate(case["profiles"]) if all(map(admits, x, x.values()))]
    return found or [case["active_profile"]]


def passed(how: str, lacking: List[str]) -> int:
    print(how)
    if lacking:
        print(f"Cannot tell: the fault was found with the {lacking[0]} flag, which this lacks.")
    return 3 if lacking else 0


def check(case: Dict[str, Any]) -> int:
    inputs, expected, allowance = (
        dict(np.load(HERE / f"{role}.npz")) for role in ("inputs", "expected", "allowance")
    )
    product = installed(case["settings"]["product"])
    if not product:
        print("Install tensorrt or tensorrt-rtx.")
        return 3
    trt, gpu = importlib.import_module(product), has_gpu()
    if not gpu and (product == "tensorrt" or case["phase"] not in ("parse", "build")):
        return 3
    print(product, trt.__version__)
    session = Session(trt, case["settings"], sys.argv[1:])
    if len(sys.argv[1:]) < len(case["settings"]["plugins"]):
        print(f"Give the plugin libraries as arguments: {case['settings']['plugins']!a}")
        return 3
    lacking = [x.upper() for x in PRECISION_FLAGS if case["settings"][x] and not has_flag(trt, x)]
    if case["timeout"]:
        faulthandler.dump_traceback_later(case["timeout"], exit=True)
    plan = session.build(HERE / "model.onnx", case, inputs)
    if not gpu:
        return passed("It parses and builds.", lacking)
    files = (HERE / f"earlier_{number}.npz" for number in range(case.get("earlier_calls", 0)))
    earlier = [dict(np.load(file)) for file in files]
    engine = session.load(plan)
    for turn in range(RUNS):
        # Specialised kernels vary from load to load.
        if turn and not turn % 2 and case["profiles"]:
            del engine
            engine = session.load(plan)
        for call in earlier:
            run(engine, call, admitting(engine, case, call)[0], specialised=turn % 2 == 1)
        profiles = admitting(engine, case, inputs)
        outputs = run(engine, inputs, profiles[turn // 2 % len(profiles)], turn % 2 == 1)
        for name in allowance:
            found = mismatch(expected[name], outputs[name], allowance[name])
            if found:
                print(f"FAULT: {name!a} {found}")
                return 1
    checked = f"{len(allowance)} of {len(outputs)} outputs"
    return passed(f"It runs, and {checked} were checked and agree.", lacking)


def main() -> int:
    case = json.loads((HERE / "reproducer.json").read_text(encoding="utf-8"))
    try:
        return check(case)
    except StepFailed as error:
        step, message = error.args
    except RuntimeFailure as error:
        step, message = "run", error
    except BisectError as error:
        step, message = "set-up", error
    is_same = step == case["phase"]  # A failure in another step says nothing of the fault.
    # A log file on Windows may lack the letters of a name.
    message = str(message).encode("ascii", "backslashreplace").decode()
    print(f"{'FAULT' if is_same else 'Cannot tell'}: the {step} step fails: {message}")
    return 1 if is_same else 3


if __name__ == "__main__":
    sys.exit(main())
