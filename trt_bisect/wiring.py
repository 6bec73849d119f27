"""Put the parts together for one call: the case, the backends and their runners."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from trt_bisect import pytorch
from trt_bisect.backends.base import Backend
from trt_bisect.backends.custom import Custom, RunFunction
from trt_bisect.backends.custom_ops import function_for
from trt_bisect.backends.earlier import Earlier
from trt_bisect.backends.evaluator import Evaluator
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.stand_in import WithStandIn
from trt_bisect.backends.trt import TensorRT, with_defaults
from trt_bisect.backends.trt_fitting import fitted
from trt_bisect.conversion import convert
from trt_bisect.errors import BisectError
from trt_bisect.graph import external, plugins, walk
from trt_bisect.graph.index import Graph
from trt_bisect.judge import Obstacle
from trt_bisect.judge.custom_types import with_types_of
from trt_bisect.judge.memory import MemoryLimit
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.judge.user_errors import preprocessing
from trt_bisect.loading.case import Case, load_case
from trt_bisect.loading.deepstream import Config, is_config, load_config
from trt_bisect.loading.model import ModelSource
from trt_bisect.loading.spill import spilled
from trt_bisect.pipeline import search
from trt_bisect.recording import unpacked
from trt_bisect.report import reasons
from trt_bisect.report.live import live_progress
from trt_bisect.report.record import Record
from trt_bisect.report.report import Report
from trt_bisect.report.story import Sides
from trt_bisect.search.result import INTERRUPTED, Result
from trt_bisect.search.session import Session, Steps
from trt_bisect.tensors import Tensors
from trt_bisect.trials.budget import Budget, BudgetSpent, check_seconds
from trt_bisect.trials.cache import Cache, CacheChoice
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

logger = logging.getLogger(__name__)

# ONNX's evaluator runs some ops in Python loops. A second opinion is not worth a long wait.
_SECOND_OPINION_SECONDS = 30


@dataclass(frozen=True)
class Plan:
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
    shapes: Any = None
    converts_to: str | None = None


def run_search(
    model: ModelSource,
    inputs: Any,
    profile: Any,
    target: Backend | RunFunction | None,
    reference: Backend | RunFunction | None,
    plan: Plan,
) -> Report:
    timeout, budget, crew = plan.timeout, plan.budget, plan.crew
    check_seconds("timeout", timeout)
    model, inputs, profile = unpacked(model, inputs, profile)
    model, profile, backend, config = settled(model, profile, target_backend(target))
    exported = (
        export_for(backend, plan, model, inputs, profile) if pytorch.is_module(model) else None
    )
    if exported:
        model, inputs, profile = exported.model, exported.samples, exported.profile
    loaded = functools.cache(
        lambda: load_case(model, inputs, profile, original=plan.original, shapes=plan.shapes)
    )
    trusted = reference_backend(reference)
    feeding = config and _check_feeding(config, loaded())
    backend = fit_to_model(backend, loaded, plan)
    with (
        needing_a_sound_machine(),  # The search itself keeps what it has.
        contextlib.ExitStack() as files,
        live_progress(plan.progress) as live,
        Runner(backend, timeout, budget, Cache.open(plan.cache), crew, live) as tested,
        references(trusted, live, plan) as (judge, evaluator),
    ):
        live.count_builds, first = lambda: tested.builds, judge.runner
        live.has_remedy = lambda: tested.counts.remedied
        if plan.saved and plan.saved.earlier_steps:
            tested.earlier = Earlier(plan.saved.earlier_steps)
        tested.start()
        first.start()
        case = loaded()
        loaded.cache_clear()  # Or the model would stay in memory after it is spilled.
        if case.original:
            case = replace(case, original=Graph(files.enter_context(spilled(case.original.model))))
        with contextlib.suppress(BudgetSpent):  # The search meets it again, and reports it.
            backend._check_model(case.graph.model, lambda: tested.capabilities)
            if isinstance(backend, TensorRT) and backend.python is not None:
                plan.memory.allow_for(tested.capabilities.memory_bytes)
        tested.weight_bytes = first.weight_bytes = external.weight_bytes(case.graph.model)
        ops = [walk.op(node) for node in walk.every_node(case.graph.model)]
        tested.nodes, tested.family = len(ops), " ".join(sorted(set(ops)))
        if crew.executor is None:  # Another machine could not read the file.
            case = lightened(case, files)
        case = knowing_plugins(case, judge)
        result = _check_export(exported, case, judge) if exported else None
        session = Session(case, tested, judge, evaluator, plan.tolerance, plan.steps)
        if plan.converts_to and not result:
            result, case = convert(
                session, plan.converts_to, lambda x: files.enter_context(spilled(x))
            )
        result = result or search(session)
        case.notes.extend(on_reference(judge, evaluator))
        if feeding:
            result = result.misfed(feeding)
        is_built_here = not (isinstance(backend, TensorRT) and backend.engine)
        if config and config.unapplied and is_built_here and result.verdict == "match":
            keys = ", ".join(config.unapplied)
            result = replace(result, obstacle=Obstacle.OTHER_ENGINE, detail=keys)
        started = tested.as_started, first.as_started
        return Report(
            result, case, Sides(*started, deepcopy(tested.counts), backend, timeout, plan.saved)
        )


def lightened(case: Case, files: contextlib.ExitStack) -> Case:
    """With its weights in a file, or each noise draw would copy them to a worker."""
    light = files.enter_context(spilled(case.graph.model))
    return case if light is case.graph.model else replace(case, graph=Graph(light))


def knowing_plugins(case: Case, reference: Reference) -> Case:
    """Declare what the user's custom ops give, and note the plugins that we define."""
    model = case.graph.model
    defined = (x.op_type for x in case.graph.nodes if x.op_type in reference.spells)
    left = {node.op_type for node in reference.spelled(model).graph.node}
    if ops := sorted(set(defined) - left):
        case.notes.append(
            f"The reference for {', '.join(ops)} is our definition in ONNX ops. If your plugin "
            "differs from NVIDIA's, give its function in tb.OnnxRuntime(custom_ops=...)."
        )
    own = [
        n for n, x in enumerate(case.graph.nodes) if function_for(reference.runner.custom_ops, x)
    ]
    if not own:
        return case
    with contextlib.suppress(BudgetSpent):  # The search meets it again, and reports it.
        return replace(case, graph=Graph(with_types_of(own, model, case.samples[0], reference)))
    return case


def settled(
    model: ModelSource, profile: Any, backend: Backend
) -> tuple[ModelSource, Any, Backend, Config | None]:
    """What the call leaves open is taken from the target's options, or a DeepStream config."""
    if profile is None or (isinstance(profile, list) and not any(profile)):
        profile = backend._profiles() or None
    if not is_config(model):
        return model, profile, backend, None
    config = load_config(model)
    if isinstance(backend, TensorRT):
        backend = with_defaults(backend, config.settings)
    return config.model, config.profile if profile is None else profile, backend, config


def export_for(
    backend: Backend, plan: Plan, module: Any, inputs: Any, profile: Any
) -> pytorch.Exported:
    """With an opset that the target knows, so that our export adds no fault of its own."""
    opset = None
    if isinstance(backend, TensorRT):
        # Its other options may need the model.
        plain = TensorRT(device=backend.device, python=backend.python)
        with (
            needing_a_sound_machine(),
            Runner(
                plain, plan.timeout, plan.budget, workers=Workers(1, plan.crew.executor)
            ) as asked,
        ):
            asked.start()
            opset = asked.capabilities.newest_opset
    return pytorch.export(module, inputs, profile, opset, plan.shapes)


def _check_export(exported: pytorch.Exported, case: Case, reference: Reference) -> Result | None:
    """Compare an export with PyTorch, and give a result if there is no point in going on."""
    case.notes.extend(exported.notes)
    reference.runner.progress.enter("Checking the export")
    try:
        found = pytorch.verify(exported, case, reference)
    except (KeyboardInterrupt, BudgetSpent) as stop:
        return Result(obstacle=Obstacle.STOPPED, stopped=str(stop) or INTERRUPTED)
    if found.is_same:
        case.notes.append(found.text)
        return None
    return Result(obstacle=Obstacle.EXPORT_DIFFERS, detail=found.text)


def _check_feeding(config: Config, case: Case) -> str | None:
    """Gives what the config's preprocessing gets wrong, and notes anything else."""
    case.notes.extend(config.notes)
    if config.preprocessing is None:
        return None
    if case.is_generated:
        case.notes.append("To check the config's preprocessing, give an input that is right.")
        return None
    found = preprocessing.check(config.preprocessing, case.samples[0][config.preprocessing.input])
    if found.differs:
        logger.warning("%s", found.text)  # Now, since the search may be long, or fail to start.
        return found.text
    case.notes.append(found.text)
    return None


def fit_to_model(backend: Backend, case: Callable[[], Case], plan: Plan) -> Backend:
    """Most backends need no model, and start while it loads."""

    def calibrate(other: TensorRT, data: Case) -> Tensors | str:
        budget, crew = plan.budget.time_only(), Workers(1, plan.crew.executor)
        with (
            live_progress(plan.progress) as live,
            Runner(other, plan.timeout, budget, Cache.open(plan.cache), crew, live) as runner,
        ):
            live.enter("Calibrating")
            try:
                _ = runner.capabilities
                runner.timeout = None  # It limits the start, but calibrating is more than a build.
                outcome = runner.run(data.graph.model, data.samples, data.profiles)
            except BudgetSpent as limit:
                return f"it {limit}."
        return outcome.failure.message if outcome.failure else outcome.results[0]

    if isinstance(backend, TensorRT) and backend._needs_model():
        return fitted(backend, case(), calibrate)
    return backend


@contextlib.contextmanager
def references(
    backend: Backend, live: Progress, plan: Plan | None = None
) -> Iterator[tuple[Reference, SecondOpinion | None]]:
    """No worker starts before it is needed."""
    budget, crew = (plan.budget.time_only(), plan.crew.for_reference()) if plan else (None, None)
    with (
        Runner(backend, None, budget, None, crew, live) as first,
        Runner(Evaluator(), _SECOND_OPINION_SECONDS, budget, progress=live) as second,
    ):
        spells = [op for op in plugins.STANDARD if not backend._has_own(op)]
        evaluator = None if isinstance(backend, Evaluator) else SecondOpinion(second, spells)
        yield Reference(first, plan.memory if plan else None, spells), evaluator


@contextlib.contextmanager
def needing_a_sound_machine() -> Iterator[None]:
    """For a call that has no best result so far to give."""
    try:
        yield
    except BudgetSpent as fault:
        raise BisectError(f"The check {fault}. Fix that, and try again.") from None


def as_backend(given: Backend | RunFunction) -> Backend:
    return given if isinstance(given, Backend) else Custom(given)


def target_backend(given: Backend | RunFunction | None) -> Backend:
    return TensorRT() if given is None else as_backend(given)


def reference_backend(given: Backend | RunFunction | None) -> Backend:
    if given is None:
        return WithStandIn() if importlib.util.find_spec("onnxruntime") else Evaluator()
    backend = as_backend(given)
    if type(backend) is OnnxRuntime:
        return WithStandIn(**vars(backend))
    if isinstance(backend, Custom) and backend._holds_one_model:
        raise BisectError(
            "A runner holds one model, and the reference must run edited ones too. "
            "Give a function (model, inputs, profile) that returns a runner for that model."
        )
    return backend


def on_reference(reference: Reference, evaluator: SecondOpinion | None) -> Iterator[str]:
    if evaluator is None:
        yield (
            "ONNX Runtime is not installed, so ONNX's own evaluator is the reference. It is slow: "
            "install onnxruntime or onnxruntime-gpu."
        )
    if reference.stand_in_reason:
        yield reasons.stood_in(reference.stand_in_reason)
