"""Measure what a remedy costs in latency, on the sample that the search is about."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.graph import edit, types
from trt_bisect.graph.partition import feeds_of, profiles_of
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.remedy import Fix, Parts
from trt_bisect.search.session import Session
from trt_bisect.tensors import Profile, Tensors, cast
from trt_bisect.trials.outcome import Outcome

Build: TypeAlias = tuple[ModelProto, Sequence[Profile], Options]


def time_remedy(findings: Findings) -> None:
    """Add its latency to a remedy. Other builds would disturb that, so it is last."""
    fix, parts, whole = findings.facts.fix, findings.facts.fallback, findings.facts.whole
    if not parts and (not fix or (whole and whole.failure)):
        return
    target = findings.oracle.session.target
    # A function's time includes its build.
    if not target.capabilities.builds_once or target.capabilities.cannot_run:
        return
    target.progress.enter("Timing the remedy")
    if fix:
        findings.record(fix=_timed(fix, findings.oracle))
    elif parts:
        findings.record(fallback=replace(parts, latencies=_latencies(parts, findings.oracle)))


def _latencies(found: Parts, oracle: Oracle) -> tuple[float, float] | None:
    """Time the parts, added up, and the whole model on ONNX Runtime with its optimisations on."""
    target, other = oracle.session.target, oracle.session.reference.runner
    values, seconds = dict(oracle.cutter.sample), list[float]()
    for part in found.parts:
        runner, feeds = target if part.is_on_target else other, feeds_of(part, values)
        outcome = runner.run(part.model, [feeds], profiles_of(part), timed="fastest", warm=True)
        if not (latency := _latency(outcome)):
            return None
        values |= outcome.results[0]
        seconds.append(latency)
    model, best = oracle.cutter.graph.model, {"optimize": True}
    alone = _latency(other.run(model, [oracle.cutter.sample], (), best, timed="fastest"))
    return (sum(seconds), alone) if alone else None


def time_side_by_side(
    session: Session,
    builds: Sequence[Build],
    sample: Tensors,
) -> list[Outcome]:
    """Build and time several models. They share the kernels that they have in common."""

    def timed(build: Build) -> Outcome:
        model, profiles, options = build
        fed = {x.name: cast(sample[x.name], types.declared(x).dtype) for x in model.graph.input}
        return session.target.run(model, [fed], profiles, options, timed="fastest", warm=True)

    return session.schedule.each(builds, timed)


def _timed(fix: Fix, oracle: Oracle) -> Fix:
    """Time a model with and without a fix and, for a repair, in FP32."""
    cutter, session = oracle.cutter, oracle.session
    builds = [
        (fix.model or cutter.graph.model, fix.profiles, fix.options),
        (cutter.graph.model, cutter.profiles, {}),
    ]
    if fix.repair and (wide := _in_fp32(session)):
        builds.append((wide[0], cutter.profiles, wide[1]))
    now, *others = map(_latency, time_side_by_side(session, builds, cutter.sample))
    slowdown, *against_fp32 = (now / each if now and each else None for each in others)
    repair = fix.repair and replace(fix.repair, against_fp32=next(iter(against_fp32), None))
    return replace(fix, slowdown=slowdown, repair=repair)


def _in_fp32(session: Session) -> tuple[ModelProto, Options] | None:
    """Give the model and the options with which nothing is narrow, if there are such."""
    case, can = session.case, session.target.capabilities
    options = next((each for each in can.alternatives if "fp16" in each), {})
    if can.scales or (can.has_layer_precision and not options):
        return None
    return (case.original.model if case.original else edit.widen(case.graph.model)), options


def _latency(outcome: Outcome) -> float | None:
    return next(iter(outcome.latencies), None)
