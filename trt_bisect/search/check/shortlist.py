"""Choose the samples of a validation set that get an error bound of their own at once."""

from collections.abc import Sequence

from trt_bisect.graph import edit
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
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
    if len(outcomes) <= FEW_SAMPLES or case.is_generated or not is_validation:
        return dict(enumerate(outcomes)), []
    try:
        expected = session.reference.run_many(edit.widen(case.graph.model), case.samples)
    except ReferenceFailed:
        return dict(enumerate(outcomes)), []
    chosen: dict[int, None] = {}
    # One noisy output would hide a small fault in another, so each has its own ranking.
    orders = [_furthest_first(name, expected, outcomes) for name in expected[0]]
    for rank in zip(*(order[:_FURTHEST] for order in orders), strict=True):
        chosen |= dict.fromkeys(rank)
    # A fault may show at only some shapes.
    at_shape = {repr([x.shape for x in case.samples[n].values()]): n for n in reversed(orders[0])}
    chosen = dict.fromkeys([*list(chosen)[:FEW_SAMPLES], *list(at_shape.values())[:FEW_SAMPLES]])
    return {index: outcomes[index] for index in sorted(chosen)}, expected


def _furthest_first(
    name: str, expected: Sequence[Tensors], outcomes: Sequence[Outcome]
) -> list[int]:
    errors = [
        max(largest_relative_error({name: right[name]}, run) for run in outcome.distinct)
        for right, outcome in zip(expected, outcomes, strict=True)
    ]
    return sorted(range(len(errors)), key=lambda index: -errors[index])
