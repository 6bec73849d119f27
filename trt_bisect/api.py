"""The functions that users call."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from trt_bisect import pytorch
from trt_bisect.backends.base import Backend, Capabilities, Precision
from trt_bisect.backends.custom import RunFunction, check_precision
from trt_bisect.backends.trt import TensorRT, from_settings
from trt_bisect.backends.trt_settings import Command
from trt_bisect.errors import BisectError
from trt_bisect.graph.narrowing import ELEMENTS
from trt_bisect.judge.memory import MemoryLimit
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.loading.case import load_case, load_sweep
from trt_bisect.loading.deepstream import is_config
from trt_bisect.loading.limits import within_memory
from trt_bisect.loading.model import ModelSource
from trt_bisect.loading.outputs import load_outputs
from trt_bisect.loading.places import span
from trt_bisect.probing import run_probe
from trt_bisect.recording import Recording
from trt_bisect.report.live import live_progress
from trt_bisect.report.points import point
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import Reproducer
from trt_bisect.report.story import Sides
from trt_bisect.report.sweep import Sweep
from trt_bisect.report.versions import Versions
from trt_bisect.search.check import check_outputs, sweep_shapes
from trt_bisect.search.classify import Assessor
from trt_bisect.search.session import Steps
from trt_bisect.tensors import Tensors
from trt_bisect.trials.budget import Budget, BudgetSpent, check_seconds
from trt_bisect.trials.cache import CacheChoice
from trt_bisect.trials.executor import Executor
from trt_bisect.trials.interrupts import handling_ctrl_c
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers
from trt_bisect.wiring import (
    Plan,
    as_backend,
    export_for,
    fit_to_model,
    knowing_plugins,
    lightened,
    needing_a_sound_machine,
    on_reference,
    reference_backend,
    references,
    run_search,
    settled,
    target_backend,
)

_NO_STEPS = Steps(shrink_nodes=False, shrink_tensors=False, workaround=False, neutral=False)


@handling_ctrl_c()
@within_memory()
def bisect(
    model: Any,
    inputs: Any = None,
    *,
    profile: Any = None,
    shapes: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    cache: CacheChoice = True,
    atol: float | None = None,
    rtol: float | None = None,
    accept: Callable[[Tensors, Tensors], object] | None = None,
    accept_all: Callable[[list[Tensors], list[Tensors]], object] | None = None,
    original: ModelSource | None = None,
    shrink_nodes: bool = True,
    shrink_tensors: bool = True,
    workaround: bool = True,
    neutral: bool = False,
    max_seconds: float | None = None,
    max_builds: int | None = None,
    max_marked_bytes: float | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Report:
    """Run a model on the target and the reference, and trace any fault to a node.

    Ctrl-C ends the search and returns the best result so far.

    Args:
        model: A path, bytes or an `onnx.ModelProto`. It is never changed. Or the path of a
            DeepStream nvinfer config, which gives the model, its precision and its profile.
            Or a PyTorch module, which is exported. `inputs` are then its example arguments.
        inputs: Arrays or tensors by input name, a lone one, a file or a test_data_set folder, or
            a list, iterable or folder of such samples.
            When absent, seeded data is made, all over the profile.
        profile: `{input: (min, opt, max)}` with shapes, or a list of such profiles. A key may also
            be a wildcard over the inputs, or a dimension's name with three sizes.
        shapes: A list of `{input: shape}` to test besides the inputs, with values made from
            theirs. Default: the profile's corners, and odd sizes between. `[]`: only the inputs.
        target: A backend, or a function `(model, inputs, profile) -> outputs by name`.
            Default: `TensorRT()`.
        reference: The same. Default: `OnnxRuntime()`.
        timeout: Seconds for one build and run on the target. Default: no limit.
        cache: A folder for the results of builds, so that no later call repeats them. Default:
            your cache folder, unless the target calls a function of yours. None: no cache.
        atol, rtol: Your own tolerance. Rounding beyond it gives the verdict "rounding".
        accept: The same, as a function `(expected, actual) -> bool` of outputs by name.
        accept_all: The same for a validation set. It gets two lists with a dict for each sample,
            and returns a bool, or a bool and a figure for the report.
        original: The model that this one was converted or quantised from, to compare with too.
        shrink_nodes: Remove nodes from each reproducer until none can go.
        shrink_tensors: Make its dimensions, weights and profile smaller.
        workaround: Look for a change with which the whole model agrees.
        neutral: Replace each reproducer's names and values, for a model that is private.
        max_seconds, max_builds: Stop there, and return the best result so far.
        max_marked_bytes: Mark every inner tensor, in batches of this size. Default: up to 1 GiB.
        workers: How many builds may run at once. Default: what suits the machine and the
            target; one if the target calls a function of yours.
        executor: A Dask client or a `concurrent.futures` executor to run the target's builds.
        progress: Show a line of progress in a notebook or a terminal.

    Raises:
        BisectError: The model, inputs or set-up need fixing.
    """
    plan = Plan(
        Steps(shrink_nodes, shrink_tensors, workaround, neutral),
        timeout,
        progress,
        cache,
        Budget(max_seconds, max_builds),
        Tolerance(atol, rtol, accept, accept_all),
        MemoryLimit(max_marked_bytes),
        Workers(workers, executor),
        original=original,
        shapes=shapes,
    )
    return run_search(model, inputs, profile, target, reference, plan)


@handling_ctrl_c()
@within_memory()
def convert(
    model: Any,
    inputs: Any = None,
    precision: Literal["fp16", "bf16"] = "fp16",
    *,
    profile: Any = None,
    shapes: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    cache: CacheChoice = True,
    atol: float | None = None,
    rtol: float | None = None,
    accept: Callable[[Tensors, Tensors], object] | None = None,
    accept_all: Callable[[list[Tensors], list[Tensors]], object] | None = None,
    max_seconds: float | None = None,
    max_builds: int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Report:
    """Convert an FP32 model, keep wide what the tolerance needs, and prove it on the target.

    The verdict is against the FP32 model. `report.model` is the result, with the same inputs and
    outputs.

    Args:
        inputs: Real samples, or a recording. The nodes are chosen by their values.
        precision: "fp16" or "bf16".

    The other arguments are those of `bisect`.
    """
    if isinstance(inputs, str) and inputs.lower() in ELEMENTS and not os.path.lexists(inputs):
        raise BisectError(f"The second argument is the inputs. Write precision={inputs!r}.")
    if not isinstance(precision, str) or precision.lower() not in ELEMENTS:
        raise BisectError(f"precision is {precision!r}. Give 'fp16' or 'bf16'.")
    if isinstance(target, TensorRT) and (
        target.fp16 or target.bf16 or target.int8 or target.engine
    ):
        raise BisectError(
            "A converted model has its own types, and needs a new engine. Drop fp16, bf16, int8 "
            "and engine from the target."
        )
    plan = Plan(
        replace(_NO_STEPS, workaround=True, is_conversion=True),
        timeout,
        progress,
        cache,
        Budget(max_seconds, max_builds),
        Tolerance(atol, rtol, accept, accept_all),
        crew=Workers(workers),
        shapes=shapes,
        converts_to=precision.lower(),
    )
    return run_search(model, inputs, profile, target, reference, plan)


@handling_ctrl_c()
@within_memory()
def rerun(
    folder: str | os.PathLike[str],
    *,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    neutral: bool = False,
    progress: bool = True,
) -> Report:
    """Run a saved reproducer again, as it is, to see whether its fault is still there.

    Args:
        target: Default: the installed TensorRT, with the settings that were saved. A TensorRT
            in another Python gets those too, where it has none of its own.
        timeout: Default: the saved limit, if the fault is a time-out.

    The other arguments are those of `bisect`.
    """
    saved = Reproducer.load(folder)
    saved_record = saved._record
    if target is None or (isinstance(target, TensorRT) and target.python is not None):
        target = from_settings(saved_record.settings, target)
    return run_search(
        Path(folder, "model.onnx"),
        # Calls that were made by steps are made again, for each subgraph too.
        saved.inputs if saved_record.earlier_steps else [*saved.earlier_inputs, saved.inputs],
        saved.profile,
        target,
        reference,
        Plan(
            replace(_NO_STEPS, neutral=neutral),
            saved_record.timeout if timeout is None else timeout,
            progress,
            saved=saved_record,
            shapes=[],
        ),
    )


@handling_ctrl_c()
@within_memory()
def probe(
    model: Any,
    inputs: Any = None,
    *,
    start: str | Sequence[str] = (),
    end: str | Sequence[str] = (),
    mark: str | Sequence[str] = (),
    profile: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    progress: bool = True,
) -> Report:
    """Build one part of a model, feed it the reference's values, and judge it. No search is made.

    The next probe of the same model reuses those values and the workers.

    Args:
        start, end: Tensors. A node's name or a module's path stands for what it writes or, as both
            start and end, for itself. Default: the model's inputs, and its outputs.
        mark: Tensors in between to make outputs too.

    The other arguments are those of `bisect`.
    """
    check_seconds("timeout", timeout)
    plan = Plan(_NO_STEPS, timeout, progress, tolerance=Tolerance(atol, rtol))
    sides = target_backend(target), reference_backend(reference)
    return run_probe(model, inputs, profile, *sides, plan, lambda x: span(x, start, end, mark))


@handling_ctrl_c()
@within_memory()
def versions(
    model: ModelSource,
    inputs: Any = None,
    *,
    targets: Sequence[Backend | RunFunction | Command],
    profile: Any = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    progress: bool = True,
) -> Versions:
    """Run a model or a saved reproducer on several targets, to see which have the same fault.

    For a model, that is the first fault of the last target that has any.

    Args:
        model: As for `bisect`, or a reproducer's folder, which has its own inputs and settings.
        targets: From the oldest to the newest. A path or a command is a `TensorRT(python=...)`.

    The other arguments are those of `bisect`.
    """
    if not isinstance(targets, list | tuple) or not targets:
        raise BisectError("targets is not a list. Give [tb.TensorRT(python=...), ...].")
    check_seconds("timeout", timeout)
    backends = [
        as_backend(x) if isinstance(x, Backend) or callable(x) else TensorRT(python=x)
        for x in targets
    ]
    folder = model if isinstance(model, str | os.PathLike) and Path(model).is_dir() else None
    saved = Reproducer.load(folder) if folder else None
    if saved and (inputs is not None or profile is not None):
        raise BisectError("A reproducer has its own inputs and profile. Drop those given.")
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    # Bad input is no fault of a target.
    if is_config(model):
        file, ranges, *_ = settled(model, profile, backends[0])
        load_case(file, inputs, ranges)
    elif not saved and not pytorch.is_module(model):
        load_case(model, inputs, profile)

    def check(target: Backend) -> Report | str:
        try:
            if not (folder and saved):
                plan = Plan(_NO_STEPS, timeout, progress)
                return run_search(model, inputs, profile, target, reference, plan)
            if isinstance(target, TensorRT):
                target = from_settings(saved._record.settings, target)
            return rerun(
                folder, target=target, reference=reference, timeout=timeout, progress=progress
            )
        except BisectError as error:
            return str(error)

    outcomes: list[Report | str] = []
    for target in backends:
        outcomes.append(outcome := check(target))
        if isinstance(outcome, Report) and outcome._is_interrupted:
            break
    outcomes += ["It was not tried, because of Ctrl-C."] * (len(backends) - len(outcomes))
    return Versions(outcomes, saved)


@handling_ctrl_c()
@within_memory()
def sweep(
    model: Any,
    profile: Any = None,
    *,
    inputs: Any = None,
    shapes: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    max_seconds: float | None = None,
    progress: bool = True,
) -> Sweep:
    """Build one engine, and judge and time it at shapes all over the profile.

    Ctrl-C or `max_seconds` ends it, and the shapes that were not judged are "inconclusive".

    Args:
        inputs: A PyTorch module's example arguments. Default: floats at the profile's opt.
        shapes: A list of `{input: shape}` to try. Default: up to 49 for each profile, from its
            opt, its corners and points between.

    The other arguments are those of `bisect`.
    """
    check_seconds("timeout", timeout)
    plan = Plan(_NO_STEPS, timeout, progress, budget=Budget(max_seconds), shapes=shapes)
    model, profile, backend, _ = settled(model, profile, target_backend(target))
    exported = None
    if pytorch.is_module(model):
        inputs = pytorch.example_for(model, profile) if inputs is None else inputs
        exported = export_for(backend, plan, model, inputs, profile)
        model, profile = exported.model, exported.profile
    elif inputs is not None:
        raise BisectError("A sweep makes an ONNX model's inputs. Give yours to tb.bisect.")
    case = load_sweep(model, profile, shapes)
    backend = fit_to_model(backend, lambda: case, plan)
    with (
        needing_a_sound_machine(),
        contextlib.ExitStack() as files,
        live_progress(progress) as live,
        Runner(backend, timeout, plan.budget, progress=live) as tested,
        references(reference_backend(reference), live, plan) as (trusted, evaluator),
    ):
        live.count_builds = lambda: tested.builds
        trusted.runner.start()
        with contextlib.suppress(BudgetSpent):  # The sweep meets it again, and reports it.
            _ = tested.capabilities  # A bad set-up should not wait for the reference.
            backend._check_model(case.graph.model, lambda: tested.capabilities)
        case = knowing_plugins(lightened(case, files), trusted)
        if exported:
            found = pytorch.verify(exported, replace(case, shapes=None), trusted)
            if not found.is_same:
                raise BisectError(
                    f"The ONNX model already differs from your module{found.text}. Change the "
                    "module so that it exports faithfully, and try again."
                )
            case.notes.extend([*exported.notes, found.text])
        swept = sweep_shapes(case, tested, trusted, evaluator, plan.budget.deadline)
    capabilities = tested.as_started
    points = [point(case, *x, capabilities.name) for x in zip(case.samples, swept, strict=True)]
    results = [each.result for each in swept]
    runs = sum(each.actual.runs for each in swept)
    notes = [f"This rests on {runs} runs of the model."] if runs else []
    notes += case.notes
    notes += on_reference(trusted, evaluator)
    return Sweep(
        points, capabilities, trusted.runner.as_started, tested.builds, results, notes, case.files
    )


@handling_ctrl_c()
@within_memory()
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
    progress: bool = True,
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
    with (
        needing_a_sound_machine(),
        contextlib.ExitStack() as files,
        live_progress(progress) as live,
        references(reference_backend(reference), live) as (trusted, evaluator),
    ):
        trusted.runner.start()
        case = knowing_plugins(lightened(case, files), trusted)
        assessor = Assessor(case.graph, Capabilities("the outputs given"), tolerance, evaluator)
        result = check_outputs(assessor, trusted, case.samples, given, precision)
        case.notes.extend(on_reference(trusted, evaluator))
        sides = Sides(assessor.target, trusted.runner.as_started)
        return Report(result, case, sides)


def record(*modules: Any) -> Recording:
    """Record a working program's calls to its models, as inputs and a profile for each.

        with tb.record() as recording:
            my_pipeline()
        for each in recording:
            tb.bisect(each.model, each.inputs, profile=each.profile)

    Args:
        modules: The PyTorch modules to record. Default: every ONNX Runtime session.
    """
    return Recording(modules)


def assert_match(result: Report | Sweep) -> None:
    """Raise AssertionError, with the whole report as its message, unless the verdict is "match".

    So a test does not pass on a machine that could check nothing.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if not isinstance(result, Report | Sweep):
        raise BisectError("assert_match takes a result. Write tb.assert_match(tb.bisect(model)).")
    if result.verdict != "match":
        raise AssertionError(str(result))


def assert_builds(report: Report) -> None:
    """Raise AssertionError, with the whole report as its message, unless the model was built.

    It needs no GPU, and takes no notice of what the engine computes.
    """
    __tracebackhide__ = True
    if not isinstance(report, Report):
        raise BisectError("assert_builds takes a report. Write tb.assert_builds(tb.bisect(model)).")
    if not report._standing.has_built:
        raise AssertionError(f"The model was not built.\n{report}")
