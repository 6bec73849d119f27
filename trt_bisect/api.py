"""The functions that users call."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trt_bisect.backends.base import Backend, Capabilities, Precision
from trt_bisect.backends.custom import Custom, RunFunction, check_precision
from trt_bisect.backends.evaluator import Evaluator
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.stand_in import WithStandIn
from trt_bisect.backends.trt import TensorRT, from_settings
from trt_bisect.backends.trt_fitting import fitted
from trt_bisect.errors import BisectError
from trt_bisect.graph import external
from trt_bisect.graph.index import Graph
from trt_bisect.judge.memory import MemoryLimit
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.loading.case import Case, load_case, load_sweep
from trt_bisect.loading.model import ModelSource
from trt_bisect.loading.outputs import load_outputs
from trt_bisect.loading.spill import spilled
from trt_bisect.pipeline import search
from trt_bisect.report import reasons
from trt_bisect.report.live import live_progress
from trt_bisect.report.points import point
from trt_bisect.report.record import Record
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import Reproducer
from trt_bisect.report.story import Sides
from trt_bisect.report.sweep import Sweep
from trt_bisect.search.check import check_outputs, sweep_shapes
from trt_bisect.search.session import Session, Steps
from trt_bisect.tensors import Tensors
from trt_bisect.trials.budget import Budget, BudgetSpent, MachineFault, check_seconds
from trt_bisect.trials.cache import Cache, CacheChoice
from trt_bisect.trials.executor import Executor
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

# ONNX's evaluator runs some ops in Python loops. A second opinion is not worth a long wait.
_SECOND_OPINION_SECONDS = 30
_NO_STEPS = Steps(shrink_nodes=False, shrink_tensors=False, workaround=False, neutral=False)


def bisect(
    model: ModelSource,
    inputs: Any = None,
    *,
    profile: Any = None,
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
        model: A path, bytes or an `onnx.ModelProto`. It is never changed.
        inputs: Arrays or tensors by input name, a lone one, a file or a test_data_set folder, or
            a list, iterable or folder of such samples.
            When absent, seeded data is made, all over the profile.
        profile: `{input: (min, opt, max)}`, or a list of such profiles.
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
        max_marked_bytes: Inner tensors beyond this size are marked in batches and kept on disk.
            Default: a 32nd of the machine's memory.
        workers: How many builds may run at once. Default: what suits the machine and the
            target; one if the target calls a function of yours.
        executor: A Dask client or a `concurrent.futures` executor to run the target's builds.
        progress: Show a line of progress in a notebook or a terminal.

    Raises:
        BisectError: The model, inputs or set-up need fixing.
    """
    plan = _Plan(
        Steps(shrink_nodes, shrink_tensors, workaround, neutral),
        timeout,
        progress,
        cache,
        Budget(max_seconds, max_builds),
        Tolerance(atol, rtol, accept, accept_all),
        MemoryLimit(max_marked_bytes),
        Workers(workers, executor),
        original=original,
    )
    return _search(model, inputs, profile, target, reference, plan)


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
        target: Default: the installed TensorRT, with the settings that were saved.
        timeout: Default: the saved limit, if the fault is a time-out.

    The other arguments are those of `bisect`.
    """
    saved = Reproducer.load(folder)
    record = saved._record
    return _search(
        Path(folder, "model.onnx"),
        saved.inputs,
        saved.profile,
        from_settings(record.settings) if target is None else target,
        reference,
        _Plan(
            replace(_NO_STEPS, neutral=neutral),
            record.timeout if timeout is None else timeout,
            progress,
            saved=record,
        ),
    )


def sweep(
    model: ModelSource,
    profile: Any = None,
    *,
    shapes: Any = None,
    target: Backend | RunFunction | None = None,
    reference: Backend | RunFunction | None = None,
    timeout: float | None = None,
    progress: bool = True,
) -> Sweep:
    """Build one engine, and judge and time it at shapes all over the profile.

    Args:
        shapes: A list of `{input: shape}` to try. Default: up to 49 for each profile, from its
            opt, its corners and points between.

    The other arguments are those of `bisect`.
    """
    check_seconds("timeout", timeout)
    case = load_sweep(model, profile, shapes)
    backend = _fitted(_target_backend(target), lambda: case, _Plan(_NO_STEPS, timeout, progress))
    with (
        _needing_a_sound_machine(),
        live_progress(progress) as live,
        Runner(backend, timeout, progress=live) as tested,
        _references(_reference_backend(reference), live) as (trusted, evaluator),
    ):
        live.count_builds = lambda: tested.builds
        trusted.runner.start()
        capabilities = tested.capabilities  # A bad set-up should not wait for the reference.
        backend._check_model(case.graph.model, lambda: capabilities)
        swept = sweep_shapes(case, tested, trusted, evaluator)
    points = [point(case, *x, capabilities.name) for x in zip(case.samples, swept, strict=True)]
    results = [each.result for each in swept]
    runs = sum(each.actual.runs for each in swept)
    notes = [f"This rests on {runs} runs of the model."] if runs else []
    notes += _on_reference(trusted, evaluator)
    return Sweep(points, capabilities, trusted.runner.as_started, tested.builds, results, notes)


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
        _needing_a_sound_machine(),
        live_progress(progress) as live,
        _references(_reference_backend(reference), live) as (trusted, evaluator),
    ):
        result = check_outputs(case, trusted, evaluator, given, tolerance, precision)
    case.notes.extend(_on_reference(trusted, evaluator))
    return Report(result, case, Sides(Capabilities("the outputs given"), trusted.runner.as_started))


def assert_match(result: Report | Sweep) -> None:
    """Raise AssertionError, with the whole report as its message, unless the verdict is "match".

    So a test does not pass on a machine that could check nothing.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if not isinstance(result, Report | Sweep):
        raise BisectError("assert_match takes a result. Write tb.assert_match(tb.bisect(model)).")
    if result.verdict != "match":
        raise AssertionError(str(result))


@dataclass(frozen=True)
class _Plan:
    """How one search is to be run."""

    steps: Steps
    timeout: float | None
    progress: bool
    cache: CacheChoice = None
    budget: Budget = field(default_factory=Budget)
    tolerance: Tolerance = field(default_factory=Tolerance)
    memory: MemoryLimit = field(default_factory=MemoryLimit)
    crew: Workers = field(default_factory=Workers)
    saved: Record | None = None
    original: ModelSource | None = None


def _search(
    model: ModelSource,
    inputs: Any,
    profile: Any,
    target: Backend | RunFunction | None,
    reference: Backend | RunFunction | None,
    plan: _Plan,
) -> Report:
    timeout, budget, crew = plan.timeout, plan.budget, plan.crew
    check_seconds("timeout", timeout)
    loaded = functools.cache(lambda: load_case(model, inputs, profile, original=plan.original))
    trusted = _reference_backend(reference)
    backend = _fitted(_target_backend(target), loaded, plan)
    with (
        contextlib.ExitStack() as files,
        live_progress(plan.progress) as live,
        Runner(backend, timeout, budget, Cache.open(plan.cache), crew, live) as tested,
        _references(trusted, live, plan) as (judge, evaluator),
    ):
        live.count_builds, first = lambda: tested.builds, judge.runner
        tested.start()
        first.start()
        case = loaded()
        loaded.cache_clear()  # Or the model would stay in memory after it is spilled.
        if case.original:
            case = replace(case, original=Graph(files.enter_context(spilled(case.original.model))))
        backend._check_model(case.graph.model, lambda: tested.capabilities)
        if isinstance(backend, TensorRT) and backend.python is not None:
            plan.memory.allow_for(tested.capabilities.memory_bytes)
        tested.weight_bytes = first.weight_bytes = external.weight_bytes(case.graph.model)
        if crew.executor is None:  # Another machine could not read the file.
            light = files.enter_context(spilled(case.graph.model))
            case = case if light is case.graph.model else replace(case, graph=Graph(light))
        result = search(Session(case, tested, judge, evaluator, plan.tolerance, plan.steps))
        case.notes.extend(_on_reference(judge, evaluator))
        started = tested.as_started, first.as_started
        return Report(
            result, case, Sides(*started, deepcopy(tested.counts), backend, timeout, plan.saved)
        )


def _fitted(backend: Backend, case: Callable[[], Case], plan: _Plan) -> Backend:
    """Most backends need no model, and start while it loads."""

    def calibrate(other: TensorRT, data: Case) -> Tensors | str:
        budget, crew = plan.budget.time_only(), Workers(1, plan.crew.executor)
        with (
            live_progress(plan.progress) as live,
            Runner(other, None, budget, Cache.open(plan.cache), crew, live) as runner,
        ):
            live.enter("Calibrating")
            try:
                outcome = runner.run(data.graph.model, data.samples, data.profiles)
            except BudgetSpent as limit:
                return f"it {limit}."
        return outcome.failure.message if outcome.failure else outcome.results[0]

    if isinstance(backend, TensorRT) and backend._needs_model():
        return fitted(backend, case(), calibrate)
    return backend


@contextlib.contextmanager
def _references(
    backend: Backend, live: Progress, plan: _Plan | None = None
) -> Iterator[tuple[Reference, SecondOpinion | None]]:
    """No worker starts before it is needed."""
    budget, crew = (plan.budget.time_only(), plan.crew.for_reference()) if plan else (None, None)
    with (
        Runner(backend, None, budget, None, crew, live) as first,
        Runner(Evaluator(), _SECOND_OPINION_SECONDS, budget, progress=live) as second,
    ):
        evaluator = None if isinstance(backend, Evaluator) else SecondOpinion(second)
        yield Reference(first, plan.memory if plan else None), evaluator


@contextlib.contextmanager
def _needing_a_sound_machine() -> Iterator[None]:
    """For a call that has no best result so far to give."""
    try:
        yield
    except MachineFault as fault:
        raise BisectError(f"The check {fault}. Fix that, and try again.") from None


def _backend(given: Backend | RunFunction) -> Backend:
    return given if isinstance(given, Backend) else Custom(given)


def _target_backend(given: Backend | RunFunction | None) -> Backend:
    return TensorRT() if given is None else _backend(given)


def _reference_backend(given: Backend | RunFunction | None) -> Backend:
    if given is None:
        return WithStandIn() if importlib.util.find_spec("onnxruntime") else Evaluator()
    backend = _backend(given)
    if type(backend) is OnnxRuntime:
        return WithStandIn(**vars(backend))
    if isinstance(backend, Custom) and backend._holds_one_model:
        raise BisectError(
            "A runner holds one model, and the reference must run edited ones too. "
            "Give a function (model, inputs, profile) that returns a runner for that model."
        )
    return backend


def _on_reference(reference: Reference, evaluator: SecondOpinion | None) -> Iterator[str]:
    if evaluator is None:
        yield (
            "ONNX Runtime is not installed, so ONNX's own evaluator is the reference. It is slow: "
            "install onnxruntime or onnxruntime-gpu."
        )
    if reference.stand_in_reason:
        yield reasons.stood_in(reference.stand_in_reason)
