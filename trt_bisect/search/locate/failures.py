"""Find each independent failure in a model that the target cannot parse, build or run."""

from trt_bisect.search.confirm.experiments import diagnose
from trt_bisect.search.oracle.trials import Problem, Trial
from trt_bisect.search.result import Result
from trt_bisect.search.subgraph.cutter import Subgraph

_MOST_FAILURES = 5


def trace_failures(problem: Problem, whole: Trial, result: Result) -> None:
    """Each failure found is cut out of the model, and what is left is tried again."""
    cutter, trial = problem.cutter, whole
    left = set(cutter.main_nodes(whole.subgraph.nodes))
    for _ in range(_MOST_FAILURES):
        found = diagnose(problem, trial, None)
        assert found.trial and trial.failure
        first = result.diagnoses[0].culprit if result.diagnoses else -1
        if trial is not whole and (found.culprit is None or first is None or found.culprit < first):
            # The verdict is about the failure that the user has. This one may come of cutting.
            result.notes.append(f"With that cut out, the rest fails too: {trial.failure.message}")
            return
        found.behind_another = trial is not whole
        result.add(found)
        left -= found.trial.subgraph.nodes
        rest = cutter.close(cutter.with_support(left))
        if found.culprit is None or found.culprit in rest or not rest:
            return
        trial = problem.run(Subgraph(rest), judge=False)
        if trial.failure is None:
            return
    result.notes.append("With these cut out the rest still fails, so there are more failures.")
