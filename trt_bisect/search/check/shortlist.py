"""Choose the samples of a validation set that get an error bound of their own at once."""

from collections.abc import Sequence

from trt_bisect.graph import edit
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.judge.error_bound.borrowed import TIMES_AS_FAR
from trt_bisect.search.session import Session
from trt_bisect.tensors import FEW_SAMPLES, Tensors
from trt_bisect.trials.outcome import Outcome

_FURTHEST = 8


def shortlist(
    session: Session, outcomes: Sequence[Outcome]
) -> tuple[dict[int, Outcome], list[Tensors]]:
    """Choose the samples that get an error bound of their own at once.

    Gives their outcomes, by index and in order, and any outputs that the reference gave for all.
    """
    case = session.case
    is_validation = session.tolerance.accept_all or case.original
    is_few, is_conversion = len(outcomes) <= FEW_SAMPLES, session.steps.is_conversion
    is_worth_it = len(outcomes) > 1 if is_conversion else not is_few
    if not is_worth_it or case.is_generated or not is_validation:
        return dict(enumerate(outcomes)), []
    try:
        expected = session.reference.run_many(edit.widen(case.graph.model), case.samples)
    except ReferenceFailed:
        return dict(enumerate(outcomes)), []
    # One noisy output would hide a small fault in another, so each has its own ranking.
    errors = [_errors(name, expected, outcomes) for name in expected[0]]
    orders = [sorted(range(len(x)), key=x.__getitem__, reverse=True) for x in errors]
    if is_few:  # The first sample's marked model is being built already.
        pairs = zip(errors, orders, strict=True)
        far = {order[0] for x, order in pairs if x[order[0]] > TIMES_AS_FAR * x[0]}
        return {index: outcomes[index] for index in sorted({0, *far})}, expected
    chosen: dict[int, None] = {}
    for rank in zip(*(order[:_FURTHEST] for order in orders), strict=True):
        chosen |= dict.fromkeys(rank)
    # A fault may show at only some shapes.
    at_shape = {repr([x.shape for x in case.samples[n].values()]): n for n in reversed(orders[0])}
    chosen = dict.fromkeys([*list(chosen)[:FEW_SAMPLES], *list(at_shape.values())[:FEW_SAMPLES]])
    return {index: outcomes[index] for index in sorted(chosen)}, expected


def _errors(name: str, expected: Sequence[Tensors], outcomes: Sequence[Outcome]) -> list[float]:
    return [
        max(largest_relative_error({name: right[name]}, run) for run in outcome.distinct)
        for right, outcome in zip(expected, outcomes, strict=True)
    ]
