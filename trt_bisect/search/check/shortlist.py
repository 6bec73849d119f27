"""Choose the samples of a validation set that are judged element by element."""

from collections.abc import Sequence

from trt_bisect.graph import edit
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.search.findings import Findings
from trt_bisect.search.session import Session
from trt_bisect.tensors import FEW_SAMPLES, Tensors
from trt_bisect.trials.outcome import Outcome

_FURTHEST = 8


def shortlist(
    session: Session, outcomes: Sequence[Outcome], findings: Findings
) -> tuple[dict[int, Outcome], list[Tensors]]:
    """Those, by their index and in order, and any outputs that the reference gave for all."""
    case = session.case
    if len(outcomes) <= FEW_SAMPLES or case.is_generated:
        return dict(enumerate(outcomes)), []
    try:
        expected = session.reference.run_many(edit.widen(case.graph.model), case.samples)
    except ReferenceFailed:
        return dict(enumerate(outcomes)), []
    pairs = zip(expected, outcomes, strict=True)
    errors = [max(largest_relative_error(x, run) for run in each.distinct) for x, each in pairs]
    order = sorted(range(len(errors)), key=lambda index: -errors[index])
    # A small fault may show at only some shapes, so the furthest at each comes too.
    at_shape = {repr([x.shape for x in case.samples[n].values()]): n for n in reversed(order)}
    chosen = list(dict.fromkeys([*order[:_FURTHEST], *at_shape.values()]))[:FEW_SAMPLES]
    findings.note(
        f"All {len(errors)} samples were compared with the reference. The {len(chosen)} that were "
        "furthest from it, overall or at their shape, were held to the error bound."
    )
    return {index: outcomes[index] for index in sorted(chosen)}, expected
