"""Find each independent failure in a model that the target cannot parse, build or run."""

from collections.abc import Iterator

from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Request
from trt_bisect.search.reduce import Reducer

_MOST_FAILURES = 5


def each_failure(whole: Whole, findings: Findings) -> Iterator[Reducer]:
    cutter, trial = whole.oracle.cutter, whole.trial
    left, first = set(cutter.main_nodes(cutter.whole.nodes)), None
    for _ in range(_MOST_FAILURES):
        assert trial.failure
        yield (reducer := findings.follow(whole.oracle, trial))
        found = reducer.best
        if first is not None and (found.culprit is None or found.culprit < first):
            # The verdict is about the failure that the user has. This one may come of cutting.
            findings.settle(reducer, "absent")
            findings.note(f"The rest of the model may fail too: {trial.failure.message}")
            return
        findings.settle(reducer, "present" if first is None else "behind")
        left, first = left - found.nodes, found.culprit if first is None else first
        rest = cutter.runnable(left)
        if found.culprit is None or found.culprit in rest.nodes or not rest.nodes:
            return
        if not (trial := whole.oracle.trials.run(Request(rest))).failure:
            return
    findings.note("There are more failures: with these nodes cut out, the rest still fails.")
