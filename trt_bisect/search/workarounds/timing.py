"""Measure what a remedy costs in latency, on the sample that the search is about."""

from dataclasses import replace

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.search.findings import Findings
from trt_bisect.tensors import Profile


def time_remedy(findings: Findings) -> None:
    """Add its slowdown to a workaround or repair. Other builds would disturb that, so it is last.

    With the kernels that builds share, the two differ only in those that the change reaches.
    """
    fix, whole = findings.facts.fix, findings.facts.whole
    if not fix or (whole and whole.failure):
        return
    cutter, target = findings.oracle.cutter, findings.oracle.session.target
    # A function's time includes its build.
    if not target.capabilities.builds_once or target.capabilities.cannot_run:
        return

    def latency(build: tuple[ModelProto, list[Profile], Options]) -> float | None:
        model, profiles, options = build
        outcome = target.run(model, [cutter.sample], profiles, options, timed="fastest", warm=True)
        return next(iter(outcome.latencies), None)

    target.progress.enter("Timing the remedy")
    changed = fix.model or cutter.graph.model, list(fix.profiles), fix.options
    now, then = target.schedule.each(
        [changed, (cutter.graph.model, list(cutter.profiles), {})], latency
    )
    findings.record(fix=replace(fix, slowdown=now / then if now and then else None))
