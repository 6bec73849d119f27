"""Look for a fault that comes and goes. A built engine has been run again in its worker already."""

from collections.abc import Iterator
from itertools import starmap

from trt_bisect.judge import ErrorBound
from trt_bisect.search.check.twin import add_twin, past_invalid_twins
from trt_bisect.search.session import Session
from trt_bisect.tensors import identical
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.reruns import MOST_RUNS

_QUICK_SECONDS = 5.0
_TURNS = (
    " The runs took turns on the fallback kernels, with which each new shape starts, and the "
    "specialised ones that follow. The fault may be in only one set."
)


def call_again(session: Session, seconds: float) -> Outcome | None:
    """Run the user's function again on every sample, or give None if that does not apply.

    A function builds with each call, so only one that took few `seconds` is called again.
    """
    case, target = session.case, session.target
    if target.capabilities.builds_once or target.counts_builds or seconds > _QUICK_SECONDS:
        return None
    add_twin(session)
    model, runs = case.graph.model, range(1, MOST_RUNS)
    return past_invalid_twins(
        session,
        lambda: target.run(model, case.every_sample, case.profiles, runs=runs, revisits=True),
    )


def is_news(again: Outcome, first: Outcome) -> bool:
    if again.failure or any(each.furthest for each in again.reruns):
        return True
    return not all(starmap(identical, zip(first.results, again.results, strict=False)))


def unsteady(bound: ErrorBound, outcome: Outcome, *, took_turns: bool) -> Iterator[str]:
    """Yield a note if the runs on one sample are further apart than rounding can take them."""
    first, *others = outcome.distinct
    for other in others:
        if moved := [n for n in bound.expected if not bound.close_to(first, other, {n} & {*first})]:
            yield (
                f"The outputs {moved} changed by more than rounding between {outcome.runs} runs "
                "on the same inputs."
            ) + (_TURNS if took_turns else "")
