"""Find which earlier calls to an engine a fault needs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from trt_bisect.backends.earlier import NO_CALLS, Earlier, worth_trying
from trt_bisect.judge.evidence import Doubt, Evidence, Repeats
from trt_bisect.search.oracle import Trial
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import TestCase
from trt_bisect.trials.outcome import Outcome

# A fault that comes and goes by chance passes so many builds alone, and then fails so many after
# one sequence, less than once in 250 times.
BUILDS = 4
_MOST_GIVEN = 8


def run_after(session: Session, test_case: TestCase, earlier: Earlier) -> Outcome:
    """Make those calls and then the test case's own, in a process that has run nothing."""
    model, inputs, profiles = test_case.model, test_case.inputs, test_case.profiles
    return session.target.run(model, [inputs], profiles, fresh=True, earlier=earlier)


def needed_calls(
    session: Session,
    test_case: TestCase,
    is_faulty: Callable[[Outcome], bool],
    candidates: Iterable[Earlier],
) -> tuple[Earlier, Outcome] | None:
    """Give the first sequence after which it always goes wrong, if it never does by itself."""
    session.target.progress.enter("Trying other calls first")

    def is_wrong_alone() -> bool:
        return is_faulty(run_after(session, test_case, NO_CALLS))

    if is_wrong_alone():
        return None
    for earlier in candidates:
        if is_faulty(outcome := run_after(session, test_case, earlier)):
            for _ in range(BUILDS - 1):
                if is_wrong_alone() or not is_faulty(run_after(session, test_case, earlier)):
                    return None
            return earlier, outcome
    return None


def sequences_before(session: Session, sample: int) -> Iterator[Earlier]:
    """Yield the sequences that fit any subgraph, and then those of the model's other samples."""
    yield from worth_trying(session.case.profiles)
    samples = session.case.every_sample
    nearest = sorted(range(len(samples)), key=lambda n: (n > sample, abs(n - sample)))
    others = nearest[1 : _MOST_GIVEN + 1]
    yield from (Earlier(given=[samples[number]]) for number in others)
    if len(others) > 1:
        yield Earlier(given=[samples[number] for number in sorted(others)])


def of_whole_model(
    session: Session, test_case: TestCase, trial: Trial, earlier: Earlier
) -> Diagnosis:
    """Describe a fault that needs earlier calls, and that no cut of the model has shown."""
    evidence = Evidence(
        trial.failure, Doubt.WHOLE_SEQUENCE, repeats=Repeats(BUILDS, BUILDS), earlier=earlier
    )
    graph = session.case.graph
    if not session.target.capabilities.takes_any_model:
        return Diagnosis(replace(evidence, untraced=Doubt.BUILT_ENGINE), graph, trial)
    return Diagnosis(
        evidence,
        graph,
        trial,
        test_case,
        [node for node in graph.nodes if node.op_type != "Constant"],
        trial.expected,
        trial.allowance,
        is_withheld=session.steps.neutral,
    )
