"""The functions that users call."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from numbers import Real
from typing import Any

from trt_bisect.backends.base import Backend, Precision
from trt_bisect.backends.custom import Custom, RunFunction, check_precision
from trt_bisect.backends.evaluator import Evaluator
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.loading.case import Case, load_case
from trt_bisect.loading.model import ModelSource
from trt_bisect.loading.outputs import load_outputs
from trt_bisect.report.report import Report
from trt_bisect.search.given_outputs import check_outputs
from trt_bisect.search.investigation import Investigation
from trt_bisect.tensors import Tensors
from trt_bisect.trials.runner import Runner

# ONNX's evaluator runs some ops in Python loops. A second opinion is not worth a long wait.
_SECOND_OPINION_SECONDS = 30


def bisect(
    model: ModelSource,
    inputs: Any = None,
    *,
    profile: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    cache: str | os.PathLike[str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    accept: Callable[[Tensors, Tensors], object] | None = None,
) -> Report:
    """Run a model on the target and the reference, and trace any fault to a node.

    Ctrl-C ends the search and returns the best result so far.

    Args:
        model: A path, bytes or an `onnx.ModelProto`. It is never changed.
        inputs: Arrays by input name, a lone array, an .npz or .npy path, or a list of such
            samples. Seeded data is made when absent.
        profile: `{input: (min, opt, max)}`, or a list of such profiles.
        target: A backend, or a function `(model, inputs, profile) -> outputs by name`.
            Default: `TensorRT()`.
        reference: The same. Default: `OnnxRuntime()`.
        timeout: Seconds for one build and run on the target. Default: no limit.
        cache: Reserved for a folder of trial results. Nothing is cached on disk.
        atol, rtol: Your own tolerance. Rounding beyond it gives the verdict "rounding".
        accept: The same, as a function `(expected, actual) -> bool` of outputs by name.

    Raises:
        BisectError: The model, inputs or set-up need mending.
    """
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise BisectError(f"timeout is {timeout!r}. Give a positive number of seconds, or None.")
    tolerance = Tolerance(atol, rtol, accept)
    case = load_case(model, inputs, profile)
    trusted = _reference_backend(reference, case)
    with contextlib.ExitStack() as stack:
        tested = stack.enter_context(
            Runner(TensorRT() if target is None else _backend(target), timeout)
        )
        first = stack.enter_context(Runner(trusted))
        second = stack.enter_context(Runner(Evaluator(), _SECOND_OPINION_SECONDS))
        tested.start()
        first.start()
        evaluator = None if isinstance(trusted, Evaluator) else Reference(second)
        result = Investigation(case, tested, Reference(first), evaluator, tolerance).run()
    return Report(
        result, case, target=tested.description, reference=first.description, builds=tested.builds
    )


def compare(
    model: ModelSource,
    inputs: Any,
    *,
    outputs: Any,
    precision: Precision | None = None,
    reference: Backend | RunFunction | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    accept: Callable[[Tensors, Tensors], object] | None = None,
) -> Report:
    """Check what your own code produced against the reference. Needs no GPU or TensorRT.

    Args:
        inputs: What the model should have been fed, in any form that `bisect` takes.
        outputs: Arrays or raw bytes, by name or in the model's order; or the path of an .npz,
            .npy or raw file, or of trtexec's `--exportOutput` JSON. A list for several samples.
        precision: "fp32", "tf32", "fp16" or "bf16". Default: TF32, and failing that FP16.

    The other arguments are those of `bisect`.
    """
    if inputs is None:
        raise BisectError("compare needs the inputs that gave these outputs. Pass them too.")
    if precision is not None:
        check_precision(precision)
    tolerance = Tolerance(atol, rtol, accept)
    case = load_case(model, inputs, needs_profile=False)
    given = load_outputs(case.graph, outputs, len(case.samples))
    with Runner(_reference_backend(reference, case)) as runner:
        result = check_outputs(case, Reference(runner), given, tolerance, precision)
    return Report(result, case, target="the outputs given", reference=runner.description, builds=0)


def _backend(given: Backend | RunFunction) -> Backend:
    return given if isinstance(given, Backend) else Custom(given)


def _reference_backend(given: Backend | RunFunction | None, case: Case) -> Backend:
    if given is not None:
        return _backend(given)
    if importlib.util.find_spec("onnxruntime"):
        return OnnxRuntime()
    case.notes.append(
        "ONNX Runtime is not installed, so ONNX's own evaluator is the reference. It is slow: "
        "install onnxruntime or onnxruntime-gpu."
    )
    return Evaluator()
