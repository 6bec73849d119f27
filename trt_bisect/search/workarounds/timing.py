"""What a change costs in latency, on the sample that the search is about."""

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.remedy import Fix
from trt_bisect.trials.outcome import Outcome


def can_be_timed(oracle: Oracle) -> bool:
    """Say whether a run has a latency of its own. A function's time includes its build."""
    can = oracle.session.target.capabilities
    return can.builds_once and not can.cannot_run


def timed(
    oracle: Oracle, model: ModelProto | None = None, options: Options | None = None
) -> Outcome:
    """Build and time a model. With the timing cache, only the kernels that differ are new."""
    cutter, target, model = oracle.cutter, oracle.session.target, model or oracle.cutter.graph.model
    return target.run(model, [cutter.sample], cutter.profiles, options, timed="fastest", warm=True)


def ratio(after: Outcome, before: Outcome) -> float | None:
    now, then = (next(iter(each.latencies), None) for each in (after, before))
    return now / then if now and then else None


def slowdown(oracle: Oracle, fix: Fix) -> float | None:
    """Measure a fix's slowdown, by two builds one after the other."""
    if not can_be_timed(oracle):
        return None
    return ratio(timed(oracle, fix.model, fix.options), timed(oracle))
