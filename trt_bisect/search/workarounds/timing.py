"""Measure what a remedy costs in latency, on the sample that the search is about."""

from dataclasses import replace

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.graph.partition import feeds_of, profiles_of
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.remedy import Fix, Parts
from trt_bisect.tensors import Profile
from trt_bisect.trials.outcome import Outcome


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
        findings.record(fix=replace(fix, slowdown=_slowdown(fix, findings.oracle)))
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


def _slowdown(fix: Fix, oracle: Oracle) -> float | None:
    """Time a model with and without a fix. They share the kernels that the fix does not reach."""
    cutter, target = oracle.cutter, oracle.session.target

    def latency(build: tuple[ModelProto, list[Profile], Options]) -> float | None:
        model, profiles, options = build
        outcome = target.run(model, [cutter.sample], profiles, options, timed="fastest", warm=True)
        return _latency(outcome)

    changed = fix.model or cutter.graph.model, list(fix.profiles), fix.options
    now, then = target.schedule.each(
        [changed, (cutter.graph.model, list(cutter.profiles), {})], latency
    )
    return now / then if now and then else None


def _latency(outcome: Outcome) -> float | None:
    return next(iter(outcome.latencies), None)
